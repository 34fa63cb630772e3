// An MPI program that checks all that it receives. It knows nothing of hostverbs.
#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

namespace {

using Word = uint64_t;
constexpr size_t kMiB = (1 << 20) / sizeof(Word);

struct World {
  int rank;
  int size;

  [[nodiscard]] int next() const { return (rank + 1) % size; }
  [[nodiscard]] int previous() const { return (rank + size - 1) % size; }
};

void check(bool good, const char* what) {
  if (good) return;
  std::fprintf(stderr, "wrong result: %s\n", what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// Differs by sender, round and place, so that stale or misplaced bytes show.
Word pattern(int sender, int round, size_t index) {
  return Word(sender + 1) << 56 | Word(round) << 40 | index;
}

void fill(std::span<Word> words, int sender, int round) {
  for (size_t i = 0; i < words.size(); ++i) words[i] = pattern(sender, round, i);
}

bool holds(std::span<const Word> words, int sender, int round) {
  Word wrong = 0;
  for (size_t i = 0; i < words.size(); ++i) wrong |= words[i] ^ pattern(sender, round, i);
  return wrong == 0;
}

// Straight from malloc. UCX caches registrations, so this memory is still registered when it is
// resized or freed, and when the next buffer takes its place.
class Buffer {
 public:
  explicit Buffer(size_t count) { resize(count); }

  void resize(size_t count) {
    data_.reset(static_cast<Word*>(std::realloc(data_.release(), count * sizeof(Word))));
    check(data_ != nullptr, "out of memory");
    count_ = count;
  }
  [[nodiscard]] std::span<Word> words() const { return {data_.get(), count_}; }

 private:
  std::unique_ptr<Word, void (*)(void*)> data_{nullptr, std::free};
  size_t count_ = 0;
};

// Passes a message round the ring of ranks, in place.
void pass_on(const World& world, std::span<Word> in, int round) {
  const Buffer out(in.size());
  fill(out.words(), world.rank, round);
  const int count = static_cast<int>(in.size());
  MPI_Sendrecv(out.words().data(), count, MPI_UINT64_T, world.next(), round, in.data(), count,
               MPI_UINT64_T, world.previous(), round, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  check(holds(in, world.previous(), round), "a message");
}

void point_to_point(const World& world) {
  int round = 0;
  for (const size_t count : {size_t{1}, size_t{100}, size_t{5000}, kMiB, 5 * kMiB + 1, 64 * kMiB}) {
    for (int again = 0; again < 2; ++again) pass_on(world, Buffer(count).words(), ++round);
  }

  Buffer growing(1);
  for (size_t count = 1000; count < 8 * kMiB; count *= 3) {
    pass_on(world, growing.words(), ++round);
    const size_t before = growing.words().size();
    growing.resize(count);
    check(holds(growing.words().first(before), world.previous(), round), "a resized buffer");
  }
}

void forking(const World& world) {
  const Buffer buffer(kMiB);
  pass_on(world, buffer.words(), 1);
  const pid_t child = fork();
  if (child == 0) {
    fill(buffer.words(), world.rank, 2);
    _exit(0);
  }
  // The child's status is no matter: with an adapter it may lack the buffer, and crash.
  check(child > 0 && waitpid(child, nullptr, 0) == child, "fork");
  check(holds(buffer.words(), world.previous(), 1), "a buffer that a child overwrote");
  pass_on(world, buffer.words(), 3);
}

void collectives(const World& world) {
  for (const size_t count : {size_t{1}, size_t{3000}, kMiB}) {
    const int length = static_cast<int>(count);
    std::vector<Word> words(count);
    if (world.rank == 0) fill(words, 0, 0);
    MPI_Bcast(words.data(), length, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    check(holds(words, 0, 0), "MPI_Bcast");

    fill(words, world.rank, 1);
    MPI_Allreduce(MPI_IN_PLACE, words.data(), length, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (size_t i = 0; i < count; ++i) {
      for (int rank = 0; rank < world.size; ++rank) words[i] -= pattern(rank, 1, i);
      check(words[i] == 0, "MPI_Allreduce");
    }

    std::vector<Word> out(count * world.size);
    std::vector<Word> in(out.size());
    const auto part = [&](std::span<Word> all, int rank) {
      return all.subspan(rank * count, count);
    };
    for (int rank = 0; rank < world.size; ++rank) fill(part(out, rank), world.rank, rank);
    MPI_Alltoall(out.data(), length, MPI_UINT64_T, in.data(), length, MPI_UINT64_T, MPI_COMM_WORLD);
    for (int rank = 0; rank < world.size; ++rank) {
      check(holds(part(in, rank), rank, world.rank), "MPI_Alltoall");
    }
  }
}

class Window {
 public:
  explicit Window(std::span<Word> words) {
    MPI_Win_create(words.data(), static_cast<MPI_Aint>(words.size_bytes()), sizeof(Word),
                   MPI_INFO_NULL, MPI_COMM_WORLD, &handle_);
  }
  ~Window() { MPI_Win_free(&handle_); }
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  operator MPI_Win() const { return handle_; }

 private:
  MPI_Win handle_ = MPI_WIN_NULL;
};

void put_and_get(const World& world) {
  std::vector<Word> exposed(kMiB);
  std::vector<Word> local(kMiB);
  const Window window(exposed);
  fill(local, world.rank, 0);
  MPI_Win_fence(0, window);
  MPI_Put(local.data(), kMiB, MPI_UINT64_T, world.next(), 0, kMiB, MPI_UINT64_T, window);
  MPI_Win_fence(0, window);
  check(holds(exposed, world.previous(), 0), "MPI_Put");

  fill(exposed, world.rank, 1);
  MPI_Win_fence(0, window);
  MPI_Get(local.data(), kMiB, MPI_UINT64_T, world.next(), 0, kMiB, MPI_UINT64_T, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  check(holds(local, world.next(), 1), "MPI_Get");
}

// All ranks draw tickets from one counter, so each number must be drawn exactly once.
void atomics(const World& world) {
  constexpr Word kDraws = 5;
  Word counter = 0;
  const Window window({&counter, 1});
  const Word one = 1;
  Word drawn = 0;
  MPI_Win_lock_all(0, window);
  for (Word draw = 0; draw < kDraws; ++draw) {
    Word ticket = 0;
    MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, 0, MPI_SUM, window);
    MPI_Win_flush(0, window);
    drawn += ticket;
  }
  MPI_Win_unlock_all(window);
  MPI_Allreduce(MPI_IN_PLACE, &drawn, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  const Word tickets = kDraws * world.size;
  check(drawn == tickets * (tickets - 1) / 2, "MPI_Fetch_and_op");
}

void run(const World& world, const char* name, void (*part)(const World&)) {
  const double start = MPI_Wtime();
  part(world);
  MPI_Barrier(MPI_COMM_WORLD);
  if (world.rank == 0) std::printf("%-16s right, in %.2f s\n", name, MPI_Wtime() - start);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  World world{};
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  run(world, "point to point", point_to_point);
  run(world, "fork", forking);
  run(world, "collectives", collectives);
  run(world, "put and get", put_and_get);
  run(world, "atomics", atomics);
  if (world.rank == 0) std::printf("All results of %d ranks are right\n", world.size);
  MPI_Finalize();
}
