// Selective signaling, the separate receive CQ, and shared receive queues.
#include <random>

#include "rpma/biased_lock.hpp"
#include "rpma/pair.hpp"

namespace hv::test {
namespace {

using Signaling = Pair;
using ReceiveCq = Pair;
using SharedReceives = Pair;

TEST_F(Signaling, QuietOperationsNeverJamASendQueueOfTen) {
  const char* chosen = getenv("RPMA_TEST_OPERATIONS");
  const uint64_t count = chosen ? std::stoull(chosen) : 20'000;
  connect({.config = {.sq_size = 10}}, {.usage = Usage::kAtomic});
  for (uint64_t i = 0; i < count; ++i) {
    post([&] {
      return here->connection.fetch_add(here->remote_words(0), 1, here->words(0), kQuiet);
    });
  }
  post([&] { return here->connection.read(here->words(1), here->remote_words(0), {7}); });
  EXPECT_EQ(here->next().context, 7);
  EXPECT_FALSE(here->connection.cq().poll());
  EXPECT_EQ(here->word(1), count);
}

TEST_F(Signaling, AFullQueueSaysTryAgainUntilItIsPolled) {
  connect();
  const auto write = [&](uint64_t context) {
    return here->connection.write(here->remote_words(0), here->words(0), {context});
  };
  for (uint64_t i = 0; i < 10; ++i) ASSERT_TRUE(write(i));
  EXPECT_FALSE(write(10));
  EXPECT_FALSE(here->connection.wait_for_room());
  EXPECT_ERROR(Errc::kTryAgain, write(10).or_throw());
  EXPECT_EQ(here->next().context, 0);
  ASSERT_TRUE(write(10));
  for (uint64_t i = 1; i <= 10; ++i) EXPECT_EQ(here->next().context, i);
}

TEST_F(Signaling, HiddenCompletionsEndNoWait) {
  connect({.config = {.signal_interval = 1}});
  CompletionQueue cq = here->connection.cq();
  ASSERT_TRUE(here->connection.write(here->remote_words(0), here->words(0), kQuiet));
  ASSERT_TRUE(readable(cq.fd(), kDeadline));
  EXPECT_FALSE(cq.wait(kGlance));
  EXPECT_FALSE(readable(cq.fd(), kNoWait));
}

TEST_F(Signaling, AFailureAndAllBehindItKeepTheirContexts) {
  connect();
  RemoteSpan wrong = here->remote_words(0);
  wrong.address += kSize;
  // The send holds the others up until all are posted.
  ASSERT_TRUE(here->connection.send({}, kQuiet));
  for (uint64_t i = 1; i < 9; ++i) {
    ASSERT_TRUE(here->connection.read(here->words(0), i == 3 ? wrong : here->remote_words(0),
                                      {i, Report::kOnError}));
  }
  there([](End& end) { end.connection.receive({}).or_throw(); });
  for (uint64_t i = 3; i < 9; ++i) {
    const Completion failed = here->next();
    EXPECT_EQ(failed.context, i);
    EXPECT_EQ(failed.operation, Operation::kRead);
    EXPECT_EQ(failed.status, i == 3 ? IBV_WC_REM_ACCESS_ERR : IBV_WC_WR_FLUSH_ERR);
  }
}

TEST_F(Signaling, ReceivesMetOnTheWayAreKeptInOrder) {
  connect();
  for (uint64_t i = 0; i < 3; ++i) ASSERT_TRUE(here->connection.receive({}, i));
  there([](End& end) {
    for (int i = 0; i < 3; ++i) end.connection.send({}).or_throw();
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(end.next().ok());
  });
  ASSERT_TRUE(readable(here->connection.cq().fd(), kDeadline));
  for (int i = 0; i < 50; ++i) {
    post([&] { return here->connection.write(here->remote_words(0), here->words(0), kQuiet); });
  }
  for (uint64_t i = 0; i < 3; ++i) EXPECT_EQ(here->next().context, i);
  EXPECT_FALSE(here->connection.cq().poll());
}

TEST_F(Signaling, AnyMixYieldsJustTheCompletionsThatWereAskedFor) {
  prepare();
  std::minstd_rand random(1);
  for (const uint32_t depth : {1, 2, 7, 40}) {
    dial({.sq_size = depth, .signal_interval = depth == 7 ? depth : 0});
    std::vector<uint64_t> wanted;
    std::vector<uint64_t> got;
    const auto poll_some = [&] {
      std::array<Completion, 40> batch;
      const size_t count = here->connection.cq().poll(std::span(batch).first(1 + random() % 40));
      for (size_t i = 0; i < count; ++i) got.push_back(batch[i].context);
    };
    for (uint64_t i = 0; i < 500; ++i) {
      const Options options{i, random() % 8 < i / 60 ? Report::kAlways : Report::kOnError};
      if (options.report == Report::kAlways) wanted.push_back(i);
      while (!here->connection.write(here->remote_words(0), here->words(0), options)) {
        if (!here->connection.wait_for_room(kDeadline)) poll_some();
      }
    }
    while (got.size() < wanted.size() && here->connection.cq().wait(kDeadline)) poll_some();
    EXPECT_EQ(got, wanted) << "depth " << depth;
  }
}

TEST_F(Signaling, ThreadsPostWhileAnotherPolls) {
  constexpr uint64_t kEach = 1000;
  connect({}, {.usage = Usage::kAtomic});
  const auto add = [&](uint64_t thread) {
    for (uint64_t i = 1; i <= kEach; ++i) {
      const Options options{2 * i + thread, i % 20 == 0 ? Report::kAlways : Report::kOnError};
      ASSERT_TRUE(eventually([&] {
        return here->connection.fetch_add(here->remote_words(0), 1, here->words(0), options).posted;
      }));
    }
  };
  const std::array threads{std::jthread(add, 0), std::jthread(add, 1)};
  std::array<uint64_t, 2> latest{};
  while (latest[0] + latest[1] < 2 * kEach) {
    const uint64_t context = here->next().context;
    ASSERT_EQ(context / 2, latest[context % 2] += 20);
  }
  EXPECT_EQ(word_there(0), 2 * kEach);
}

// Each lock can be revoked only once, so there are many.
TEST(BiasedLock, ExcludesItsOwnerWhileASecondThreadArrives) {
  using hostverbs::internal::BiasedLock;
  struct Guarded {
    BiasedLock lock;
    uint64_t count = 0;

    void add() {
      const BiasedLock::Guard held(lock);
      const uint64_t before = count;
      for (int i = 0; i < 20; ++i) std::atomic_signal_fence(std::memory_order_seq_cst);
      count = before + 1;
    }
  };
  for (int round = 0; round < 200; ++round) {
    Guarded guarded;
    guarded.add();
    std::atomic<bool> done{false};
    std::jthread second([&] {
      guarded.add();
      done = true;
    });
    uint64_t added = 2;
    for (; !done && added < 20'000; ++added) guarded.add();
    second.join();
    ASSERT_EQ(guarded.count, added);
  }
}

TEST_F(ReceiveCq, TakesReceivesAndWritesWithImmediateAndNothingElse) {
  connect({.config = {.rcq_size = 4}});
  CompletionQueue cq = here->connection.cq();
  CompletionQueue rcq = here->connection.receive_cq();
  EXPECT_ERROR(Errc::kUnsharedChannel, here->connection.wait());
  ASSERT_TRUE(here->connection.receive(here->words(0), 1));
  ASSERT_TRUE(here->connection.receive({}, 2));
  there([](End& end) {
    end.connection.send(end.words(0), kQuiet).or_throw();
    end.connection.write_with_immediate(end.remote_words(1), end.words(0), 5).or_throw();
    EXPECT_TRUE(end.next().ok());
  });
  ASSERT_TRUE(readable(rcq.fd(), kDeadline));
  EXPECT_FALSE(readable(cq.fd(), kGlance));
  EXPECT_FALSE(cq.poll());
  ASSERT_TRUE(rcq.wait(kNoWait));
  EXPECT_EQ(need(rcq.next(kDeadline)).operation, Operation::kReceive);
  EXPECT_EQ(need(rcq.next(kDeadline)).operation, Operation::kReceiveWrite);

  ASSERT_TRUE(here->connection.write(here->remote_words(0), here->words(0), {3}));
  ASSERT_TRUE(cq.wait(kDeadline));
  EXPECT_FALSE(rcq.wait(kGlance));
  EXPECT_EQ(need(cq.poll()).context, 3);
}

TEST_F(ReceiveCq, CanShareTheMainCqsDescriptor) {
  connect({.config = {.rcq_size = 4, .shared_channel = true}});
  Connection& connection = here->connection;
  EXPECT_ERROR(Errc::kSharedChannel, connection.cq().wait());
  EXPECT_EQ(connection.wait(kGlance), Ready::kNone);
  ASSERT_TRUE(connection.receive({}, 1));
  there([](End& end) { end.connection.send({}).or_throw(); });
  ASSERT_TRUE(readable(connection.completion_fd(), kDeadline));
  ASSERT_EQ(connection.wait(kNoWait), Ready::kReceiveCq);
  EXPECT_EQ(need(connection.receive_cq().poll()).context, 1);
  ASSERT_TRUE(connection.write({}, {}, {2}));
  ASSERT_EQ(connection.wait(kDeadline), Ready::kCq);
  EXPECT_EQ(need(connection.cq().poll()).context, 2);
}

TEST_F(ReceiveCq, AFullReceiveQueueSaysTryAgain) {
  connect({.config = {.rq_size = 3}});
  int posted = 0;
  while (posted < 100 && here->connection.receive({})) ++posted;
  EXPECT_GE(posted, 3);
  EXPECT_LT(posted, 100);  // A device may round the size up.
}

TEST_F(SharedReceives, ServeSeveralConnections) {
  prepare();
  there([](End& end) {
    end.srq = SharedReceiveQueue(end.peer);
    for (uint64_t i = 0; i < 2; ++i) end.srq.receive(end.words(i), i).or_throw();
    EXPECT_ERROR(Errc::kInvalid, end.listener.next({.shared_channel = true, .srq = &end.srq}));
  });
  std::vector<Connection> earlier;
  for (uint64_t i = 0; i < 2; ++i) {
    dial({}, {.rcq_size = 4});
    here->word(0) = 50 + i;
    ASSERT_TRUE(here->connection.send(here->words(0)));
    ASSERT_TRUE(here->next().ok());
    earlier.push_back(std::move(here->connection));
    there([i](End& end) {
      const Completion received = End::next(end.srq.receive_cq());
      EXPECT_EQ(received.context, i);
      EXPECT_EQ(received.qp_number, end.connection.qp_number());
      EXPECT_EQ(end.word(i), 50 + i);
      EXPECT_FALSE(end.connection.receive_cq());
      EXPECT_ERROR(Errc::kInvalid, end.connection.receive({}));
      keep(std::move(end.connection));
    });
  }
}

TEST_F(SharedReceives, WithoutACqCompleteOnTheConnections) {
  prepare();
  there([](End& end) {
    end.srq = SharedReceiveQueue(end.peer, {.rcq_size = 0});
    EXPECT_FALSE(end.srq.receive_cq());
    end.srq.receive(end.words(0), 6).or_throw();
  });
  dial();
  ASSERT_TRUE(here->connection.send(here->words(0)));
  there([](End& end) { EXPECT_EQ(end.next().context, 6); });
}

}  // namespace
}  // namespace hv::test
