// One rank of a Gloo job on the ibverbs transport, which checks the result of each collective.
// Usage: gloo RANK SIZE FOLDER. The ranks exchange their addresses through files in FOLDER.
#include <gloo/allgather_ring.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/barrier_all_to_all.h>
#include <gloo/broadcast_one_to_all.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include <cstdint>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Words = std::vector<uint64_t>;
using Context = std::shared_ptr<gloo::Context>;

// Differs by rank and place, so that misplaced bytes show.
Words pattern(int rank, int count) {
  Words words(count);
  for (size_t i = 0; i < words.size(); ++i) words[i] = static_cast<uint64_t>(rank + 1) << 40 | i;
  return words;
}

// The first barrier keeps a rank from deregistering buffers that a slower rank still writes to.
// Gloo does not await all of its sends, yet aborts if a buffer is destroyed before their CQEs have
// come. Those CQEs precede the peers' messages of the second barrier.
void run(gloo::Algorithm&& algorithm, gloo::Algorithm& barrier) {
  algorithm.run();
  barrier.run();
  barrier.run();
}

void check(bool good, const std::string& what) {
  if (!good) throw std::runtime_error("wrong result: " + what);
}

void collectives(const Context& context, gloo::Algorithm& barrier, int count) {
  Words sum(count);
  Words all;
  for (int rank = 0; rank < context->size; ++rank) {
    const Words part = pattern(rank, count);
    for (size_t i = 0; i < part.size(); ++i) sum[i] += part[i];
    all.insert(all.end(), part.begin(), part.end());
  }
  const Words own = pattern(context->rank, count);

  Words words = own;
  run(gloo::AllreduceRingChunked<uint64_t>(context, {words.data()}, count), barrier);
  check(words == sum, "ring allreduce");

  words = own;
  run(gloo::AllreduceHalvingDoubling<uint64_t>(context, {words.data()}, count), barrier);
  check(words == sum, "halving-doubling allreduce");

  words = own;
  run(gloo::BroadcastOneToAll<uint64_t>(context, {words.data()}, count), barrier);
  check(words == pattern(0, count), "broadcast");

  Words gathered(all.size());
  run(gloo::AllgatherRing<uint64_t>(context, {own.data()}, gathered.data(), count), barrier);
  check(gathered == all, "allgather");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: gloo RANK SIZE FOLDER");
  auto device =
      gloo::transport::ibverbs::CreateDevice({.name = "hostverbs0", .port = 1, .index = 0});
  gloo::rendezvous::FileStore store(argv[3]);
  const auto context =
      std::make_shared<gloo::rendezvous::Context>(std::stoi(argv[1]), std::stoi(argv[2]));
  context->connectFullMesh(store, device);

  // Never destroyed, since nothing can await the CQEs of the barrier's own last sends.
  static auto& barrier = *new gloo::BarrierAllToAll(context);
  for (const int count : {16, 5001, 1 << 20}) collectives(context, barrier, count);
  std::cout << "All results of rank " << context->rank << " are right\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
