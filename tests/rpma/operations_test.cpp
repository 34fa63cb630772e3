// Operations, their arguments, and the life of a connection.
#include <algorithm>

#include "rpma/pair.hpp"

namespace hv::test {
namespace {

using Operations = Pair;
using BadInput = Pair;
using Connections = Pair;
using KilledTarget = Pair;

template <class T>
constexpr bool kMoveOnly = std::movable<T> && !std::is_copy_constructible_v<T>;
static_assert(kMoveOnly<Peer> && kMoveOnly<Listener> && kMoveOnly<Connection> &&
              kMoveOnly<CompletionQueue> && kMoveOnly<SharedReceiveQueue> &&
              kMoveOnly<LocalRegion> && kMoveOnly<RemoteRegion>);

Completion expect_done(const Completion& done, Operation operation, uint64_t context) {
  EXPECT_EQ(done.status, IBV_WC_SUCCESS);
  EXPECT_EQ(done.operation, operation);
  EXPECT_EQ(done.context, context);
  return done;
}

TEST_F(Operations, WritesGatherAndReadsScatter) {
  connect();
  for (size_t i = 0; i < 4; ++i) here->word(i) = 10 + i;
  Connection& connection = here->connection;
  ASSERT_TRUE(connection.write(here->remote_words(5, 3), {here->words(3), here->words(0, 2)}, {1}));
  ASSERT_TRUE(connection.read({here->words(9), {}, here->words(7)}, here->remote_words(5, 3), {2}));
  expect_done(here->next(), Operation::kWrite, 1);
  EXPECT_EQ(expect_done(here->next(), Operation::kRead, 2).length, 16);
  EXPECT_EQ(here->word(9), 13);
  EXPECT_EQ(here->word(7), 10);
  EXPECT_EQ(word_there(7), 11);
  EXPECT_EQ(word_there(8), 0);
}

TEST_F(Operations, EmptyOnesNeedNoRegions) {
  connect();
  there([](End& end) { end.connection.receive({}, 7).or_throw(); });
  ASSERT_TRUE(here->connection.write({}, {}, {1}));
  ASSERT_TRUE(here->connection.read({}, {}, {2}));
  ASSERT_TRUE(here->connection.send({}, {3}));
  expect_done(here->next(), Operation::kWrite, 1);
  expect_done(here->next(), Operation::kRead, 2);
  expect_done(here->next(), Operation::kSend, 3);
  there([](End& end) { EXPECT_EQ(expect_done(end.next(), Operation::kReceive, 7).length, 0); });
}

TEST_F(Operations, MessagesAndImmediatesShareTheMainCqByDefault) {
  connect();
  there([](End& end) {
    EXPECT_FALSE(end.connection.receive_cq());
    end.connection.receive({end.words(1), end.words(0)}, 1).or_throw();
    end.connection.receive(end.words(2), 2).or_throw();
    end.connection.receive({}, 3).or_throw();
  });
  here->word(0) = 40;
  here->word(1) = 41;
  ASSERT_TRUE(here->connection.send(here->words(0, 2), kQuiet));
  ASSERT_TRUE(here->connection.send_with_immediate(here->words(0), 0x01020304, kQuiet));
  ASSERT_TRUE(here->connection.write_with_immediate(here->remote_words(3), here->words(1), 0, {9}));
  expect_done(here->next(), Operation::kWrite, 9);
  there([](End& end) {
    const Completion first = expect_done(end.next(), Operation::kReceive, 1);
    EXPECT_EQ(first.length, 16);
    EXPECT_FALSE(first.immediate);
    EXPECT_EQ(first.qp_number, end.connection.qp_number());
    EXPECT_TRUE(expect_done(end.next(), Operation::kReceive, 2).immediate == 0x01020304U);
    EXPECT_TRUE(expect_done(end.next(), Operation::kReceiveWrite, 3).immediate == 0U);
    EXPECT_TRUE(std::ranges::equal(std::span(&end.word(0), 4), std::array{41U, 40U, 40U, 41U}));
  });
}

TEST_F(Operations, AtomicsReturnTheOldValue) {
  connect({}, {.usage = Usage::kAtomic});
  const RemoteSpan counter = here->remote_words(4);
  ASSERT_TRUE(here->connection.fetch_add(counter, 5, here->words(0), {1}));
  ASSERT_TRUE(here->connection.compare_swap(counter, 4, 99, here->words(1), {2}));
  ASSERT_TRUE(here->connection.compare_swap(counter, 5, 70, here->words(2), {3}));
  ASSERT_TRUE(here->connection.fetch_add(counter, 1, here->words(3), {4}));
  expect_done(here->next(), Operation::kFetchAdd, 1);
  expect_done(here->next(), Operation::kCompareSwap, 2);
  expect_done(here->next(), Operation::kCompareSwap, 3);
  expect_done(here->next(), Operation::kFetchAdd, 4);
  EXPECT_TRUE(std::ranges::equal(std::span(&here->word(0), 4), std::array{0U, 5U, 5U, 70U}));
  EXPECT_EQ(word_there(4), 71);
}

TEST_F(Operations, AtomicWritesWorkWithAndWithoutTheVerb) {
  prepare();
  for (const bool native : {true, false}) {
    dial({.native_verbs = native});
    const uint64_t value = 0x0102030405060708U + native;
    here->word(0) = ~value;
    ASSERT_TRUE(here->connection.atomic_write(here->remote_words(1), value, {1}));
    ASSERT_TRUE(here->connection.atomic_write(here->remote_words(2), here->words(0), {2}));
    expect_done(here->next(), Operation::kAtomicWrite, 1);
    expect_done(here->next(), Operation::kAtomicWrite, 2);
    EXPECT_EQ(word_there(1), value);
    EXPECT_EQ(word_there(2), ~value);
  }
}

TEST_F(BadInput, IsRefusedBeforeAnythingIsPosted) {
  connect({.config = {.sq_size = 1, .max_pieces = 2}}, {.usage = Usage::kWriteDestination});
  Connection& connection = here->connection;
  const LocalRegion sendable(here->peer, here->region.bytes(), Usage::kSend);
  const LocalSpan one = here->words(0);
  const RemoteSpan far = here->remote_words(0);
  const LocalSpan huge{one.address, uint64_t{1} << 32, one.key, one.usage};

  EXPECT_ERROR(Errc::kInvalid, here->region.span(kSize - 1, 2));
  EXPECT_ERROR(Errc::kInvalid, here->remote.span(kSize + 1, 0));
  EXPECT_ERROR(Errc::kInvalid, here->remote.span(8, UINT64_MAX - 3));
  EXPECT_ERROR(Errc::kInvalid, connection.write(far, here->words(0, 2)));
  EXPECT_ERROR(Errc::kInvalid, connection.write({}, one));
  EXPECT_ERROR(Errc::kInvalid, connection.write(here->remote.span(), {one, one, one}));
  EXPECT_ERROR(Errc::kInvalid, connection.write(far, sendable.span(0, 8)));
  EXPECT_ERROR(Errc::kInvalid, connection.read(one, far));
  EXPECT_ERROR(Errc::kInvalid, connection.receive(sendable.span()));
  EXPECT_ERROR(Errc::kInvalid, connection.send(huge));
  EXPECT_ERROR(Errc::kInvalid, connection.atomic_write(here->remote.span(4, 8), 1));
  EXPECT_ERROR(Errc::kInvalid, connection.atomic_write(here->remote.span(0, 7), 1));
  EXPECT_ERROR(Errc::kInvalid, connection.fetch_add(far, 1, one));
  EXPECT_ERROR(Errc::kUnsupported, connection.flush(far, Flush::kVisible));
  EXPECT_ERROR(Errc::kUnsupported, connection.flush({}, Flush::kPersistent));
  EXPECT_ERROR(Errc::kInvalid, connection.start());
  EXPECT_ERROR(Errc::kInvalid, LocalRegion(here->peer, {}, Usage::kSend));
  EXPECT_ERROR(Errc::kInvalid, LocalRegion(here->peer, sendable.bytes(), Usage::kNone));
  EXPECT_ERROR(Errc::kInvalid, LocalRegion(here->peer, sendable.bytes(), Usage{1 << 10}));
  const LocalRegion foreign(Peer(address(), Side::kLocal), sendable.bytes(), Usage::kSend);
  EXPECT_ERROR(Errc::kInvalid, connection.offer(foreign));

  ASSERT_TRUE(connection.write(far, one, {1}));
  expect_done(here->next(), Operation::kWrite, 1);
}

TEST_F(BadInput, EmptyHandlesThrow) {
  EXPECT_ERROR(Errc::kInvalid, Peer(nullptr));
  EXPECT_ERROR(Errc::kInvalid, Connection(Peer(), address(), "1"));
  EXPECT_ERROR(Errc::kInvalid, Listener(Peer(), address(), "0"));
  EXPECT_ERROR(Errc::kInvalid, Listener().next());
  EXPECT_ERROR(Errc::kInvalid, Connection().send({}));
  EXPECT_ERROR(Errc::kInvalid, CompletionQueue().poll());
  EXPECT_ERROR(Errc::kInvalid, SharedReceiveQueue().receive({}));
  EXPECT_ERROR(Errc::kInvalid, LocalRegion().span());
  EXPECT_ERROR(Errc::kInvalid, RemoteRegion().span(0, 1));
}

TEST_F(BadInput, DescriptorsHaveLibrpmasLayoutAndAreChecked) {
  using Bytes = std::array<uint8_t, 22>;
  const Bytes good{8, 7, 6, 5, 4, 3, 2, 1, 0, 1, 0, 0, 2, 0, 0, 0, 4, 3, 2, 1, 9, 0};
  const auto view = [](const Bytes& bytes) { return as_bytes(std::span(bytes)); };
  const RemoteSpan span = RemoteRegion::from_descriptor(view(good).first(21)).span();
  EXPECT_EQ(span.address, 0x0102030405060708);
  EXPECT_EQ(span.size, 0x200000100);
  EXPECT_EQ(span.key, 0x01020304);
  EXPECT_EQ(span.usage, Usage::kReadSource | Usage::kWriteDestination);

  EXPECT_ERROR(Errc::kInvalid, RemoteRegion::from_descriptor(view(good).first(20)));
  EXPECT_ERROR(Errc::kInvalid, RemoteRegion::from_offer(view(good).first(21)));
  // No length, a range that wraps, no usage, an unknown method, a flush method without its usage.
  for (const auto& [at, count, value] :
       {std::array{8, 8, 0}, {8, 8, 0xff}, {20, 1, 0}, {21, 1, 0x80}, {21, 1, 0x04}}) {
    Bytes bad = good;
    std::fill_n(&bad[at], count, value);
    EXPECT_ERROR(Errc::kInvalid, RemoteRegion::from_offer(view(bad))) << at << " " << value;
  }

  EXPECT_TRUE(PeerConfig::from_descriptor(PeerConfig{true}.descriptor()).direct_write_to_pmem);
  EXPECT_FALSE(PeerConfig::from_descriptor(PeerConfig{}.descriptor()).direct_write_to_pmem);
  EXPECT_ERROR(Errc::kInvalid, PeerConfig::from_descriptor({}));
  EXPECT_ERROR(Errc::kInvalid, PeerConfig::from_descriptor(view(good)));
}

TEST_F(Connections, WaitsTimeOutAndBothSidesSeeTheEnd) {
  connect();
  EXPECT_FALSE(here->connection.next_event(kGlance));
  EXPECT_FALSE(here->connection.cq().next(kGlance));
  EXPECT_FALSE(here->connection.cq().wait(kNoWait));
  there([](End& end) { EXPECT_FALSE(end.listener.next({}, kGlance)); });

  ASSERT_TRUE(here->connection.receive(here->words(0), 5));
  here->connection.disconnect();
  there([](End& end) {
    EXPECT_TRUE(readable(end.connection.event_fd(), kDeadline));
    EXPECT_EQ(need(end.connection.next_event(kNoWait)), Event::kClosed);
    end.connection.disconnect();
  });
  EXPECT_EQ(need(here->connection.next_event()), Event::kClosed);
  const Completion flushed = here->next();
  EXPECT_EQ(flushed.status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(flushed.operation, Operation::kReceive);
  EXPECT_EQ(flushed.context, 5);
}

TEST_F(Connections, ARequestThatIsDroppedIsRejected) {
  prepare();
  start_there([](End& end) {
    EXPECT_TRUE(readable(end.listener.fd(), kDeadline));
    need(end.listener.next({}, kNoWait)).close();
  });
  const Error error = error_of([&] { Connection(here->peer, address(), port).establish(); });
  other.result();
  EXPECT_EQ(error.kind(), Errc::kNotConnected);
  EXPECT_EQ(error.cause(), std::errc::connection_refused);
}

TEST_F(Connections, AnErrorNamesItsCallAndCause) {
  prepare();
  const Error error = error_of([&] { return Listener(here->peer, address(), port); });
  EXPECT_EQ(error.kind(), Errc::kProvider);
  EXPECT_TRUE(std::string(error.what()).starts_with("rdma_")) << error.what();
  EXPECT_TRUE(error.cause() == std::errc::address_in_use ||
              error.cause() == std::errc::address_not_available);
}

TEST_F(Connections, OutliveTheirListenerAndPeer) {
  connect();
  there([](End& end) {
    end.listener.close();
    end.peer.close();
  });
  here->peer.close();
  here->word(0) = 3;
  ASSERT_TRUE(here->connection.write(here->remote_words(0), here->words(0), {1}));
  CompletionQueue cq = here->connection.cq();
  ASSERT_TRUE(cq.wait(kDeadline));
  here->connection.close();
  expect_done(need(cq.poll()), Operation::kWrite, 1);
  EXPECT_EQ(word_there(0), 3);
}

TEST_F(Connections, CloseInEveryOrder) {
  prepare();
  std::array order{0, 1, 2, 3, 4};
  do {
    Peer peer(address(), Side::kLocal);
    LocalRegion region(peer, here->region.bytes().first(8), Usage::kReceive);
    SharedReceiveQueue srq(peer);
    Connection connection(peer, address(), port, {.srq = &srq});
    CompletionQueue cq = connection.cq();
    ASSERT_TRUE(srq.receive(region.span()));
    for (const int which : order) {
      EXPECT_NO_THROW(which == 0   ? peer.close()
                      : which == 1 ? region.close()
                      : which == 2 ? srq.close()
                      : which == 3 ? connection.close()
                                   : cq.close());
    }
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(KilledTarget, FailsAnOperationThatAskedForNoCompletion) {
  connect();
  other.kill();
  ASSERT_TRUE(here->connection.write(here->remote_words(0), here->words(0), {8, Report::kOnError}));
  // A kernel's CM announces the death, after which disconnecting spares the wait for the retries.
  if (here->connection.next_event(kGlance)) here->connection.disconnect();
  const Completion failed = here->next();
  EXPECT_FALSE(failed.ok());
  EXPECT_EQ(failed.context, 8);
}

}  // namespace
}  // namespace hv::test
