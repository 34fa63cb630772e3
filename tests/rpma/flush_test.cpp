// The choice of a flush method, what each promises, and the log that is built on them.
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <fstream>
#include <random>

#include "../../examples/durable_log.hpp"
#include "base/newer_verbs.hpp"
#include "rpma/pair.hpp"

namespace hv::test {
namespace {

// What a test and its children all see.
struct Board {
  std::atomic<bool> hold_syncs;
  std::atomic<bool> fail_syncs;
  std::atomic<int> syncs;
  std::atomic<uint64_t> sync_begin;
  std::atomic<uint64_t> sync_end;
  std::atomic<uint64_t> acknowledged;
  std::atomic<bool> writer_ended;
};

Board& board = *static_cast<Board*>(
    mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

}  // namespace

extern "C" [[gnu::visibility("default")]] int msync(void* address, size_t length, int flags) {
  if (flags == MS_SYNC) {
    board.sync_begin = reinterpret_cast<uintptr_t>(address);
    board.sync_end = board.sync_begin + length;
    ++board.syncs;
    eventually([] { return !board.hold_syncs; });
    if (board.fail_syncs) return errno = EIO, -1;
  }
  return reinterpret_cast<decltype(&msync)>(dlsym(RTLD_NEXT, "msync"))(address, length, flags);
}

namespace {

constexpr ConnectionConfig kAsks{.native_verbs = false, .flush_requests = FlushRequests::kSend};
constexpr ConnectionConfig kAnswers{.flush_requests = FlushRequests::kAnswer};

// The kilobytes of the mapping at `address` that are newer than their file.
uint64_t dirty(uint64_t address) {
  std::ifstream maps("/proc/self/smaps");
  bool inside = false;
  uint64_t sum = 0;
  for (std::string word; maps >> word; maps.ignore(1 << 20, '\n')) {
    if (!word.ends_with(':')) inside = std::stoull(word, nullptr, 16) == address;
    const bool counts = inside && (word == "Shared_Dirty:" || word == "Private_Dirty:");
    if (uint64_t size = 0; counts && maps >> size) sum += size;
  }
  return sum;
}

class Flushes : public Pair {
 protected:
  void SetUp() override {
    if (!has_storage()) GTEST_SKIP() << "the working directory is in memory";
    new (&board) Board{};
  }

  std::optional<FlushMethod> method(Flush type = Flush::kPersistent) {
    return here->connection.flush_method(here->remote.span(), type);
  }

  static bool device_has(uint64_t capability) {
    ibv_device_attr_ex attributes{};
    ibv_query_device_ex(find_device(address(), Side::kLocal), nullptr, &attributes);
    return attributes.device_cap_flags_ex & capability;
  }

  // Runs `body` while the other end answers requests, and then disconnects.
  template <class Body>
  void answered(Body body) {
    start_there([](End& end) { need(end.connection.next_event(kDeadline)); });
    body();
    here->connection.disconnect();
    other.result();
  }

  Completion flush(RemoteSpan range, Flush type = Flush::kPersistent) {
    post([&] { return here->connection.flush(range, type, {77}); });
    const Completion done = here->next();
    EXPECT_EQ(done.operation, Operation::kFlush);
    EXPECT_EQ(done.context, 77);
    return done;
  }
};

TEST_F(Flushes, TheBestValidMethodIsTaken) {
  prepare({}, {.backing = Backing::kFile});
  dial({.flush_requests = FlushRequests::kSend}, kAnswers);
  const bool native = device_has(newer::kDeviceFlushPersistent);
  EXPECT_EQ(need(method()), native ? FlushMethod::kNative : FlushMethod::kRequest);
  EXPECT_EQ(need(method(Flush::kVisible)), native ? FlushMethod::kNative : FlushMethod::kRead);

  // A bare descriptor says nothing of the target's device.
  here->remote = RemoteRegion::from_descriptor(here->connection.private_data());
  EXPECT_FALSE(method());
  EXPECT_EQ(need(method(Flush::kVisible)), FlushMethod::kRead);

  dial(kAsks, kAnswers);
  EXPECT_EQ(need(method()), FlushMethod::kRequest);
  EXPECT_ERROR(Errc::kInvalid, here->connection.send({}));
  EXPECT_ERROR(Errc::kInvalid, here->connection.receive({}));
  here->connection.apply({.direct_write_to_pmem = true});
  EXPECT_EQ(need(method()), FlushMethod::kRead);

  dial(kAsks, {});
  EXPECT_FALSE(method());
  dial({.native_verbs = false}, kAnswers);
  EXPECT_FALSE(method());
}

TEST_F(Flushes, MemoryThatCannotBeMadeDurableIsRefused) {
  for (const Backing backing : {Backing::kPrivate, Backing::kFileCopy, Backing::kSharedMemory}) {
    connect({.config = {.flush_requests = FlushRequests::kSend}}, {kAnswers, kAnyUsage, backing});
    EXPECT_ERROR(Errc::kUnsupported,
                 here->connection.flush(here->remote.span(), Flush::kPersistent));
    EXPECT_TRUE(flush(here->remote.span(), Flush::kVisible).ok());
  }
}

TEST_F(Flushes, ReadingStaysInsideTheRegion) {
  connect({.config = {.native_verbs = false}}, {.usage = Usage::kFlushPersistent});
  here->connection.apply({.direct_write_to_pmem = true});
  EXPECT_TRUE(flush(here->remote.span(kSize - 1, 1)).ok());
  EXPECT_TRUE(flush(here->remote.span(kSize, 0)).ok());
}

TEST_F(Flushes, LeaveNoDirtyPage) {
  prepare({}, {.backing = Backing::kFile});
  for (const bool native : {true, false}) {
    dial({.native_verbs = native, .flush_requests = FlushRequests::kSend}, kAnswers);
    here->word(0) = 5 + native;
    answered([&] {
      ASSERT_TRUE(here->connection.write(here->remote_words(600), here->words(0), kQuiet));
      EXPECT_TRUE(flush(here->remote_words(600)).ok());
    });
    there([native](End& end) {
      // The read also maps the page here, so that it counts. A kernel's pins dirty the others.
      EXPECT_EQ(end.word(600), 5 + native);
      if (!getenv("RPMA_TEST_ADDRESS")) {
        EXPECT_EQ(dirty(end.region.span().address), 0);
      }
    });
  }
}

TEST_F(Flushes, ARequestCompletesOnlyAfterTheSync) {
  connect({kAsks}, {kAnswers, kAnyUsage, Backing::kFile});
  const RemoteSpan range = here->remote.span(4090, 100);
  board.hold_syncs = true;
  answered([&] {
    EXPECT_TRUE(here->connection.write(range, here->words(0), {1}));
    EXPECT_TRUE(here->connection.flush(range, Flush::kPersistent, {2}));
    EXPECT_TRUE(eventually([] { return board.syncs == 1; }));
    EXPECT_LE(board.sync_begin, range.address);
    EXPECT_GE(board.sync_end, range.address + range.size);
    EXPECT_EQ(here->next().context, 1);
    EXPECT_FALSE(here->connection.cq().next(kGlance));
    EXPECT_FALSE(here->connection.atomic_write(here->remote_words(0), 1));
    board.hold_syncs = false;
    const Completion done = here->next();
    EXPECT_TRUE(done.ok());
    EXPECT_EQ(done.context, 2);
  });
}

TEST_F(Flushes, TheVerbCompletesOnlyAfterTheSync) {
  connect({}, {.backing = Backing::kFile});
  if (method() != FlushMethod::kNative) GTEST_SKIP() << "the device cannot flush to a file";
  const RemoteSpan range = here->remote.span(4090, 100);
  board.hold_syncs = true;
  EXPECT_TRUE(here->connection.write(range, here->words(0), kQuiet));
  EXPECT_TRUE(here->connection.flush(range, Flush::kPersistent, {1}));
  EXPECT_TRUE(here->connection.atomic_write(here->remote_words(0), 9, {2}));
  EXPECT_TRUE(eventually([] { return board.syncs == 1; }));
  EXPECT_LE(board.sync_begin, range.address);
  EXPECT_GE(board.sync_end, range.address + range.size);
  EXPECT_FALSE(here->connection.cq().next(kGlance));
  EXPECT_EQ(word_there(0), 0);
  board.hold_syncs = false;
  for (const uint64_t context : {1, 2}) {
    const Completion done = here->next();
    EXPECT_TRUE(done.ok());
    EXPECT_EQ(done.context, context);
  }
}

TEST_F(Flushes, ARequestKeepsItsDescriptorReadableUntilTheReplyHasRoom) {
  connect({kAsks},
          {{.sq_size = 1, .flush_requests = FlushRequests::kAnswer}, kAnyUsage, Backing::kFile});
  there([](End& end) { end.connection.write({}, {}).or_throw(); });
  ASSERT_TRUE(here->connection.flush(here->remote.span(), Flush::kPersistent));
  there([](End& end) {
    const int fd = end.connection.flush_request_fd();
    ASSERT_TRUE(readable(fd, kDeadline));
    EXPECT_FALSE(end.connection.next_event(kGlance));
    EXPECT_TRUE(readable(fd, kNoWait));
    EXPECT_TRUE(end.next().ok());
    EXPECT_FALSE(end.connection.next_event(kNoWait));
    EXPECT_FALSE(readable(fd, kNoWait));
  });
  EXPECT_TRUE(here->next().ok());
  EXPECT_EQ(board.syncs, 1);
}

TEST_F(Flushes, QuietRequestsGoOnWithoutPolling) {
  connect({kAsks},
          {{.sq_size = 1, .flush_requests = FlushRequests::kAnswer}, kAnyUsage, Backing::kFile});
  answered([&] {
    for (int i = 0; i < 30; ++i) {
      post([&] { return here->connection.flush(here->remote.span(), Flush::kPersistent, kQuiet); });
    }
    EXPECT_TRUE(flush(here->remote.span()).ok());
  });
  EXPECT_EQ(board.syncs, 31);
}

TEST_F(Flushes, AFailedSyncIsAnErrorAndNothingIsPublishedBehindIt) {
  connect({kAsks}, {kAnswers, kAnyUsage, Backing::kFile});
  board.fail_syncs = true;
  answered([&] {
    ASSERT_TRUE(
        here->connection.flush(here->remote.span(), Flush::kPersistent, {4, Report::kOnError}));
    const Completion failed = here->next();
    EXPECT_EQ(failed.status, IBV_WC_REM_OP_ERR);
    EXPECT_EQ(failed.context, 4);
    ASSERT_TRUE(here->connection.atomic_write(here->remote_words(0), 1));
    EXPECT_EQ(here->next().status, IBV_WC_WR_FLUSH_ERR);
  });
  EXPECT_EQ(word_there(0), 0);
}

TEST_F(Flushes, ARequestAlsoSyncsPagesThatLookClean) {
  connect({kAsks}, {kAnswers, kAnyUsage, Backing::kFile});
  board.fail_syncs = true;  // So that the pages stay as msync would find them.
  answered([&] { EXPECT_FALSE(flush(here->remote.span()).ok()); });
  EXPECT_EQ(there([](End& end) { return dirty(end.region.span().address); }), kSize >> 10);
}

TEST_F(Flushes, ARequestReachesOnlyWhatWasOffered) {
  prepare({}, {.backing = Backing::kFile});
  // An offset into the region, a length, and a change of key.
  for (const auto& [offset, size, key] :
       {std::array<uint64_t, 3>{1, kSize, 0}, {UINT64_MAX, 2, 0}, {8, UINT64_MAX, 0}, {0, 8, 1}}) {
    dial(kAsks, kAnswers);
    RemoteSpan range = here->remote.span();
    range = {range.address + offset, size, range.key ^ static_cast<uint32_t>(key), range.usage};
    answered([&] { EXPECT_EQ(flush(range).status, IBV_WC_REM_ACCESS_ERR); });
  }
  // Offered on another connection.
  const RemoteSpan first = here->remote.span();
  there([](End& end) {
    const auto bytes = keep(std::move(end.region)).bytes();
    end.region = LocalRegion(end.peer, bytes.last(8), kAnyUsage);
  });
  dial(kAsks, kAnswers);
  answered([&] { EXPECT_EQ(flush(first).status, IBV_WC_REM_ACCESS_ERR); });
  // Offered, and since deregistered.
  dial(kAsks, kAnswers);
  there([](End& end) { end.region.close(); });
  answered([&] { EXPECT_EQ(flush(here->remote.span()).status, IBV_WC_REM_ACCESS_ERR); });
  EXPECT_EQ(board.syncs, 0);
}

TEST_F(Flushes, AGarbledRequestIsRefused) {
  connect({}, {kAnswers, kAnyUsage, Backing::kFile});
  answered([&] {
    ASSERT_TRUE(here->connection.receive({}));
    ASSERT_TRUE(here->connection.send(here->words(0), kQuiet));
    EXPECT_TRUE(here->next().immediate == unsigned{IBV_WC_REM_INV_REQ_ERR});
  });
  EXPECT_EQ(board.syncs, 0);
}

TEST_F(Flushes, DisconnectingFailsAnUnansweredRequest) {
  connect({kAsks}, {kAnswers, kAnyUsage, Backing::kFile});
  ASSERT_TRUE(here->connection.flush(here->remote.span(), Flush::kPersistent, {3}));
  here->connection.disconnect();
  const Completion failed = here->next();
  EXPECT_EQ(failed.status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(failed.context, 3);
}

TEST_F(Flushes, ASlowReplyLeavesTheQueueAndItsDescriptorAsTheyWere) {
  ConnectionConfig asks = kAsks;
  asks.sq_size = asks.cq_size = 1;
  connect({asks}, {kAnswers, kAnyUsage, Backing::kFile});
  ASSERT_TRUE(here->connection.flush(here->remote.span(), Flush::kPersistent, {3}));
  CompletionQueue cq = here->connection.cq();
  EXPECT_FALSE(cq.next(Timeout{350}));  // Time for several probes.
  answered([&] {
    EXPECT_TRUE(here->next().ok());
    EXPECT_TRUE(flush(here->remote.span()).ok());
    EXPECT_TRUE(eventually([&] { return !cq.wait(kNoWait) && !readable(cq.fd(), Timeout{150}); }));
  });
}

// The target's device has taken the request, and its program never answers.
class DeadTarget : public Flushes {
 protected:
  // `step` waits in one of the ways that a program can.
  template <class Step>
  void expect_an_error(Step step) {
    connect({kAsks}, {kAnswers, kAnyUsage, Backing::kFile});
    CompletionQueue cq = here->connection.cq();
    ASSERT_TRUE(
        here->connection.flush(here->remote.span(), Flush::kPersistent, {3, Report::kOnError}));
    ASSERT_TRUE(
        there([](End& end) { return readable(end.connection.flush_request_fd(), kDeadline); }));
    EXPECT_FALSE(cq.next(kGlance));
    other.kill();
    std::optional<Completion> failed;
    ASSERT_TRUE(eventually([&] { return step(cq), (failed = cq.poll()).has_value(); }));
    EXPECT_EQ(failed->status, IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(failed->operation, Operation::kFlush);
    EXPECT_EQ(failed->context, 3);
  }
};

TEST_F(DeadTarget, FailsTheFlushOfAnEventLoop) {
  expect_an_error([](CompletionQueue& cq) {
    EXPECT_TRUE(readable(cq.fd(), kDeadline));
    cq.wait(kNoWait);
  });
}

// On the wire each of these would take the QP's seconds of retries too, and show no more.
using KilledDuringAFlush = DeadTarget;

TEST_F(KilledDuringAFlush, FailsThatOfAPoller) {
  expect_an_error([](CompletionQueue&) {});
}

TEST_F(KilledDuringAFlush, FailsThatOfASleeper) {
  expect_an_error([](CompletionQueue& cq) { EXPECT_TRUE(cq.wait(kDeadline)); });
}

TEST_F(KilledDuringAFlush, FailsThatOfOneWhoWaitsForEachEvent) {
  expect_an_error([](CompletionQueue& cq) { EXPECT_TRUE(cq.wait(kOneEvent)); });
}

// No two records are alike, so the remains of a torn one cannot pass for a later one.
std::string record(uint64_t round, uint64_t index) {
  std::string text = std::to_string(round) + "." + std::to_string(index) + " ";
  std::minstd_rand random(1 + round * 100'000 + index);
  for (uint64_t more = random() % 6000; more > 0; --more) text += static_cast<char>(random());
  return text;
}

class KilledLog : public testing::Test {
 protected:
  void start_server(std::optional<uint64_t> power_seed = {}) {
    server = std::make_unique<Process>();
    if (power_seed) {
      server->call([seed = *power_seed] {
        const auto spec =
            "power-loss@" + std::to_string(1 + seed % 23) + ",seed=" + std::to_string(seed);
        setenv("HOSTVERBS_FAULT", spec.c_str(), 1);
      });
    }
    static durable_log::Server* running = nullptr;
    port = server->call([name = file.name] {
      running = new durable_log::Server(*new durable_log::File(name.data()), address(), "0");
      return running->port();
    });
    server->start([] { running->run(); });
  }

  static void write(uint16_t port, uint64_t round, bool native, Flush type = Flush::kPersistent) {
    constexpr uint64_t kMostRecords = 12;  // So that the file never fills.
    try {
      durable_log::Writer writer(address(), std::to_string(port), native, type);
      while (board.acknowledged < kMostRecords) {
        writer.append(record(round, board.acknowledged));
        ++board.acknowledged;
      }
    } catch (const std::runtime_error&) {
      // The server has been killed.
    }
    board.writer_ended = true;
  }

  // Adds this round's records, of which the last may have been published and not acknowledged.
  void check(uint64_t round) {
    const durable_log::File log(file.name.data());
    const auto records = log.records();
    ASSERT_GE(records.size(), expected.size() + board.acknowledged);
    ASSERT_LE(records.size(), expected.size() + board.acknowledged + 1);
    for (uint64_t i = 0; expected.size() < records.size(); ++i)
      expected.push_back(record(round, i));
    ASSERT_TRUE(std::ranges::equal(records, expected));
  }

  // Writes until the server loses power.
  void lose_power(uint64_t seed, Flush type) {
    new (&board) Board{};
    start_server(seed);
    Process client;
    client.start([port = port, seed, type] { write(port, seed, seed % 2 == 0, type); });
    server->await_kill();
    client.kill();
  }

  static uint64_t rounds() {
    const char* chosen = getenv("RPMA_TEST_KILLS");
    return chosen ? std::stoull(chosen) : 16;
  }

  ScratchFile file;
  std::unique_ptr<Process> server;
  uint16_t port = 0;
  std::vector<std::string> expected;
};

TEST_F(KilledLog, KeepsEveryAcknowledgedRecordAndNoTornOne) {
  if (!has_storage()) GTEST_SKIP() << "the working directory is in memory";
  std::minstd_rand random(5);
  uint64_t unacknowledged = 0;
  for (uint64_t round = 0; round < rounds(); ++round) {
    SCOPED_TRACE("round " + std::to_string(round));
    new (&board) Board{};
    if (!server) start_server();
    Process client;
    client.start([port = port, round] { write(port, round, round % 4 < 2); });

    // The moment is a number of records, and a share of the time that the last of them took.
    const uint64_t records = 2 + random() % 4;
    const auto reach = [](uint64_t count) {
      eventually([&] { return board.acknowledged >= count || board.writer_ended; });
      return Clock::now();
    };
    const auto before = reach(records - 1);
    std::this_thread::sleep_for((reach(records) - before) * (random() % 100) / 100);
    ASSERT_GE(board.acknowledged, records);

    if (round % 2 == 0) {
      client.kill();
      // What it had sent may still be on its way, until another writer has displaced it.
      Process().call([port = port] { durable_log::Writer(address(), std::to_string(port)); });
    } else {
      server.reset();
      // Time for a false acknowledgement. Over packets, the writer would take seconds to give up.
      eventually([] { return board.writer_ended.load(); }, 5 * kGlance);
      client.kill();
    }
    const size_t known = expected.size() + board.acknowledged;
    ASSERT_NO_FATAL_FAILURE(check(round));
    unacknowledged += expected.size() - known;
  }
  std::printf("%zu records, of which %zu were not acknowledged\n", expected.size(), unacknowledged);
}

TEST_F(KilledLog, KeepsEveryAcknowledgedRecordWhenThePowerFails) {
  if (!has_storage() || !getenv("HOSTVERBS_ADDRESS"))
    GTEST_SKIP() << "it needs hostverbs and a disk";
  for (uint64_t seed = 0; seed < rounds(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    lose_power(seed, Flush::kPersistent);
    ASSERT_NO_FATAL_FAILURE(check(seed));
  }
  std::printf("%zu records over %zu seeds\n", expected.size(), rounds());
}

TEST_F(KilledLog, IsCaughtIfItsFlushesMakeNothingDurable) {
  if (!has_storage() || !getenv("HOSTVERBS_ADDRESS"))
    GTEST_SKIP() << "it needs hostverbs and a disk";
  constexpr uint64_t kSeeds = 16;
  uint64_t caught = 0;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    ASSERT_EQ(truncate(file.name.data(), 0), 0);
    lose_power(seed, Flush::kVisible);
    const durable_log::File log(file.name.data());
    try {
      const auto records = log.records();
      bool whole = records.size() >= board.acknowledged;
      for (uint64_t i = 0; i < records.size(); ++i) whole &= records[i] == record(seed, i);
      caught += !whole;
    } catch (const std::runtime_error&) {
      ++caught;
    }
  }
  std::printf("%zu of %zu seeds lost a record\n", caught, kSeeds);
  EXPECT_GE(caught, kSeeds / 2);
}

}  // namespace
}  // namespace hv::test
