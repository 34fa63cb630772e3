// The command for durable_log.hpp. The server runs until it is killed.
#include "durable_log.hpp"

using namespace durable_log;

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 4 && words[0] == "server") {
    const File file(words[3]);
    std::printf("Recovered %zu records\n", file.records().size());
    Server server(file, words[1], words[2]);
    std::printf("Listening on port %d\n", server.port());
    std::fflush(stdout);
    server.run();
  } else if (words.size() >= 3 && words[0] == "client") {
    Writer writer(words[1], words[2]);
    for (const std::string& text : std::span(words).subspan(3)) {
      writer.append(text);
      std::printf("Durable: %s\n", text.c_str());
    }
  } else if (words.size() == 2 && words[0] == "show") {
    const File file(words[1]);
    for (const auto text : file.records()) std::puts(std::string(text).c_str());
  } else {
    throw std::runtime_error(
        "usage: durable_log server ADDRESS PORT FILE\n"
        "       durable_log client ADDRESS PORT RECORD...\n"
        "       durable_log show FILE");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
