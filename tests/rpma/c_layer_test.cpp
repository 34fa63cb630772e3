// What our librpma.h has beyond the original. stock_program.c covers what the two have in common.
#include <fcntl.h>
#include <librpma.h>

#include <cstdarg>

#include "rpma/pair.hpp"
#include "support/failure.hpp"

namespace hv::test {
namespace {

constexpr int kAlways = RPMA_F_COMPLETION_ALWAYS;
constexpr int kOnError = RPMA_F_COMPLETION_ON_ERROR;

// A client in C, for a server in C++.
class CLayer : public Pair {
 protected:
  void SetUp() override {
    rpma_log_set_threshold(RPMA_LOG_THRESHOLD, RPMA_LOG_DISABLED);
    prepare();
    ASSERT_EQ(rpma_peer_new(find_device(address(), Side::kLocal), &peer), 0);
    ASSERT_EQ(rpma_mr_reg(peer, words.data(), sizeof words, 0xff, &mr), 0);
    ASSERT_EQ(rpma_conn_cfg_new(&cfg), 0);
  }

  void open() {
    start_there([](End& end) {
      end.connection = need(end.listener.next({}, kDeadline));
      end.connection.establish(end.connection.offer(end.region));
    });
    rpma_conn_req* req = nullptr;
    rpma_conn_event event{};
    rpma_conn_private_data data{};
    require(rpma_conn_req_new(peer, address(), port.c_str(), cfg, &req) == 0 &&
                rpma_conn_req_connect(&req, nullptr, &conn) == 0 &&
                rpma_conn_next_event(conn, &event) == 0 && rpma_conn_get_cq(conn, &cq) == 0 &&
                rpma_conn_get_private_data(conn, &data) == 0 &&
                rpma_mr_remote_from_descriptor(data.ptr, data.len, &remote) == 0,
            "connecting");
    other.result();
  }

  // The original would refuse this order.
  void TearDown() override {
    EXPECT_EQ(rpma_peer_delete(&peer) | rpma_mr_dereg(&mr) | rpma_conn_cfg_delete(&cfg) |
                  rpma_mr_remote_delete(&remote) | rpma_conn_delete(&conn),
              0);
  }

  rpma_completion next() {
    rpma_completion done{};
    while (rpma_conn_completion_get(conn, &done) != 0) {
      require(rpma_conn_completion_wait(conn) == 0, "waiting");
    }
    return done;
  }

  std::array<uint64_t, 4> words{};
  rpma_peer* peer = nullptr;
  rpma_mr_local* mr = nullptr;
  rpma_conn_cfg* cfg = nullptr;
  rpma_conn* conn = nullptr;
  rpma_cq* cq = nullptr;
  rpma_mr_remote* remote = nullptr;
};

// Calls with every argument null, or zero.
template <class... Arguments>
int with_nulls(int (*function)(Arguments...)) {
  return function(Arguments{}...);
}

TEST(CFunctions, RefuseNullHandles) {
  const auto check = [](auto... functions) {
    int index = 0;
    for (const int code : {with_nulls(functions)...}) EXPECT_EQ(code, RPMA_E_INVAL) << index++;
  };
  check(rpma_atomic_write, rpma_conn_apply_remote_peer_cfg, rpma_conn_cfg_delete,
        rpma_conn_cfg_get_compl_channel, rpma_conn_cfg_get_cq_size, rpma_conn_cfg_get_rcq_size,
        rpma_conn_cfg_get_rq_size, rpma_conn_cfg_get_sq_size, rpma_conn_cfg_get_srq,
        rpma_conn_cfg_get_timeout, rpma_conn_cfg_new, rpma_conn_cfg_set_compl_channel,
        rpma_conn_cfg_set_cq_size, rpma_conn_cfg_set_rcq_size, rpma_conn_cfg_set_rq_size,
        rpma_conn_cfg_set_sq_size, rpma_conn_cfg_set_srq, rpma_conn_cfg_set_timeout,
        rpma_conn_completion_get, rpma_conn_completion_wait, rpma_conn_delete, rpma_conn_disconnect,
        rpma_conn_get_compl_fd, rpma_conn_get_completion_fd, rpma_conn_get_cq,
        rpma_conn_get_event_fd, rpma_conn_get_private_data, rpma_conn_get_qp_num, rpma_conn_get_rcq,
        rpma_conn_next_event, rpma_conn_req_connect, rpma_conn_req_delete,
        rpma_conn_req_get_private_data, rpma_conn_req_new, rpma_conn_req_recv, rpma_conn_wait,
        rpma_cq_get_completion, rpma_cq_get_fd, rpma_cq_get_wc, rpma_cq_wait, rpma_ep_get_fd,
        rpma_ep_listen, rpma_ep_next_conn_req, rpma_ep_shutdown, rpma_flush, rpma_log_get_threshold,
        rpma_mr_advise, rpma_mr_dereg, rpma_mr_get_descriptor, rpma_mr_get_descriptor_size,
        rpma_mr_get_ptr, rpma_mr_get_size, rpma_mr_reg, rpma_mr_remote_delete,
        rpma_mr_remote_from_descriptor, rpma_mr_remote_get_flush_type, rpma_mr_remote_get_size,
        rpma_peer_cfg_delete, rpma_peer_cfg_from_descriptor, rpma_peer_cfg_get_descriptor,
        rpma_peer_cfg_get_descriptor_size, rpma_peer_cfg_get_direct_write_to_pmem,
        rpma_peer_cfg_new, rpma_peer_cfg_set_direct_write_to_pmem, rpma_peer_delete, rpma_peer_new,
        rpma_read, rpma_recv, rpma_send, rpma_send_with_imm, rpma_srq_cfg_delete,
        rpma_srq_cfg_get_rcq_size, rpma_srq_cfg_get_rq_size, rpma_srq_cfg_new,
        rpma_srq_cfg_set_rcq_size, rpma_srq_cfg_set_rq_size, rpma_srq_delete, rpma_srq_get_rcq,
        rpma_srq_new, rpma_srq_recv, rpma_utils_get_ibv_context,
        rpma_utils_ibv_context_is_odp_capable, rpma_write, rpma_write_atomic, rpma_write_with_imm);
}

TEST_F(CLayer, RefusesBadInputAndLogsWhy) {
  open();
  static std::string logged;
  struct Log {
    static void add(rpma_log_level, const char*, int, const char* function, const char* format,
                    ...) {
      std::array<char, 200> text{};
      va_list arguments;
      va_start(arguments, format);
      vsnprintf(text.data(), text.size(), format, arguments);
      va_end(arguments);
      logged = function + (": " + std::string(text.data()));
    }
  };
  rpma_log_set_function(Log::add);
  EXPECT_EQ(rpma_read(conn, mr, 25, remote, 0, 8, kAlways, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(logged, "");
  rpma_log_set_threshold(RPMA_LOG_THRESHOLD, RPMA_LOG_LEVEL_ERROR);
  EXPECT_EQ(rpma_write(conn, remote, kSize, mr, 0, 8, kAlways, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(logged, "rpma_write: 8 bytes at offset 16384 do not fit in 16384\n");

  EXPECT_EQ(rpma_write(conn, remote, 0, mr, 0, 8, 0, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(rpma_write(conn, remote, 0, nullptr, 0, 0, kAlways, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(rpma_send(conn, nullptr, 0, 1, kAlways, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(rpma_recv(conn, nullptr, 1, 0, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(rpma_write_atomic(conn, remote, 0, nullptr, 0, kAlways, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(rpma_flush(conn, remote, 1, kSize, RPMA_FLUSH_TYPE_VISIBILITY, kAlways, nullptr),
            RPMA_E_INVAL);
  EXPECT_EQ(rpma_mr_advise(mr, 32, 1, 0, 0), RPMA_E_INVAL);
  rpma_mr_local* another = nullptr;
  EXPECT_EQ(rpma_mr_reg(peer, words.data(), 8, 0x109, &another), RPMA_E_INVAL);
  EXPECT_EQ(rpma_conn_wait(conn, 0, &cq, nullptr), RPMA_E_NOT_SHARED_CHNL);
  ibv_wc wc{};
  EXPECT_EQ(rpma_cq_get_wc(cq, 2, &wc, nullptr), RPMA_E_INVAL);
  EXPECT_EQ(rpma_cq_get_wc(cq, 1, &wc, nullptr), RPMA_E_NO_COMPLETION);
}

TEST_F(CLayer, AllowsWhatTheOriginalsAccessFlagsDo) {
  open();
  for (int usage = 1; usage <= RPMA_MR_USAGE_RECV; usage <<= 1) {
    SCOPED_TRACE(usage);
    ASSERT_EQ(rpma_mr_dereg(&mr) | rpma_mr_reg(peer, words.data(), sizeof words, usage, &mr), 0);
    Descriptor described{};
    ASSERT_EQ(rpma_mr_get_descriptor(mr, described.data()), 0);
    EXPECT_EQ(std::to_integer<int>(described.back()), usage);

    words = {static_cast<uint64_t>(usage)};
    there([](End& end) { end.connection.receive(end.words(0)).or_throw(); });
    ASSERT_EQ(rpma_write(conn, remote, 8, mr, 0, 8, kOnError, nullptr), 0);
    ASSERT_EQ(rpma_send(conn, mr, 0, 8, kAlways, nullptr), 0);
    EXPECT_EQ(next().op_status, IBV_WC_SUCCESS);
    EXPECT_TRUE(there([](End& end) { return end.next().ok(); }));
    EXPECT_EQ(word_there(0), usage);
    EXPECT_EQ(word_there(1), usage);

    const bool writable = usage & (RPMA_MR_USAGE_READ_DST | RPMA_MR_USAGE_WRITE_SRC |
                                   RPMA_MR_USAGE_WRITE_DST | RPMA_MR_USAGE_RECV);
    ASSERT_EQ(rpma_recv(conn, mr, 8, 8, nullptr), writable ? 0 : RPMA_E_INVAL);
    ASSERT_EQ(rpma_read(conn, mr, 16, remote, 0, 8, kAlways, nullptr), writable ? 0 : RPMA_E_INVAL);
    if (!writable) continue;
    there([](End& end) { end.connection.send(end.words(0), kQuiet).or_throw(); });
    for (int i = 0; i < 2; ++i) EXPECT_EQ(next().op_status, IBV_WC_SUCCESS);
    EXPECT_EQ(words[1], usage);
    EXPECT_EQ(words[2], usage);
  }
}

TEST_F(CLayer, WritesFromReadOnlyMemory) {
  static constexpr uint64_t kConstant = 11;
  open();
  ASSERT_EQ(rpma_mr_dereg(&mr), 0);
  ASSERT_EQ(rpma_mr_reg(peer, const_cast<uint64_t*>(&kConstant), 8, RPMA_MR_USAGE_WRITE_SRC, &mr),
            0);
  ASSERT_EQ(rpma_write(conn, remote, 0, mr, 0, 8, kAlways, nullptr), 0);
  EXPECT_EQ(next().op_status, IBV_WC_SUCCESS);
  EXPECT_EQ(word_there(0), kConstant);
}

TEST_F(CLayer, ReadsARegionThatIsOnlyForFlushes) {
  there([](End& end) {
    end.word(0) = 7;
    const auto bytes = end.region.bytes();
    end.region = LocalRegion(end.peer, bytes, Usage::kFlushVisible);
  });
  open();
  EXPECT_EQ(rpma_write(conn, remote, 0, mr, 0, 8, kAlways, nullptr), RPMA_E_INVAL);
  ASSERT_EQ(rpma_read(conn, mr, 0, remote, 0, 8, kAlways, nullptr), 0);
  EXPECT_EQ(next().op_status, IBV_WC_SUCCESS);
  EXPECT_EQ(words[0], 7);
}

TEST_F(CLayer, HasTheCompletionCallsOf2021) {
  open();
  words[0] = 9;
  ASSERT_EQ(rpma_write_atomic(conn, remote, 8, mr, 0, kAlways, &words), 0);
  rpma_completion done = next();
  EXPECT_TRUE(done.op == RPMA_OP_WRITE && done.op_context == &words && done.flags == 0);
  EXPECT_EQ(word_there(1), 9);

  ASSERT_EQ(rpma_recv(conn, mr, 8, 16, &words[1]), 0);
  there([](End& end) { end.connection.send_with_immediate(end.words(1), 0x0a0b).or_throw(); });
  done = next();
  EXPECT_TRUE(done.op == RPMA_OP_RECV && done.op_context == &words[1] && done.byte_len == 8);
  EXPECT_TRUE(done.op_status == IBV_WC_SUCCESS && done.flags == IBV_WC_WITH_IMM);
  EXPECT_EQ(done.imm, 0x0a0b);
}

TEST_F(CLayer, SignalsOnlyWhereTheOriginalWouldJam) {
  open();
  int fd = -1;
  ASSERT_EQ(rpma_conn_get_completion_fd(conn, &fd), 0);
  const auto write = [&](int flags) { return rpma_write(conn, remote, 0, mr, 0, 8, flags, &fd); };
  for (int i = 0; i < 9; ++i) ASSERT_EQ(write(kOnError), 0);
  EXPECT_FALSE(readable(fd, kGlance));
  for (int i = 0; i < 100; ++i) ASSERT_TRUE(eventually([&] { return write(kOnError) == 0; }));
  ASSERT_TRUE(eventually([&] { return write(kAlways) == 0; }));
  EXPECT_EQ(next().op_context, &fd);
  for (int i = 0; i < 10; ++i) ASSERT_EQ(write(kAlways), 0);
  EXPECT_EQ(write(kAlways), RPMA_E_AGAIN);
}

TEST_F(CLayer, WaitsObeyNonBlockingDescriptors) {
  ASSERT_EQ(rpma_conn_cfg_set_compl_channel(cfg, true) | rpma_conn_cfg_set_rcq_size(cfg, 2), 0);
  open();
  int events = -1;
  int completions = -1;
  ASSERT_EQ(rpma_conn_get_event_fd(conn, &events) | rpma_conn_get_compl_fd(conn, &completions), 0);
  for (const int fd : {events, completions}) fcntl(fd, F_SETFL, O_NONBLOCK);
  rpma_conn_event event{};
  rpma_cq* ready = nullptr;
  bool is_rcq = false;
  EXPECT_EQ(rpma_conn_next_event(conn, &event), RPMA_E_NO_EVENT);
  EXPECT_EQ(rpma_conn_wait(conn, 0, &ready, &is_rcq), RPMA_E_NO_COMPLETION);
  EXPECT_EQ(rpma_cq_wait(cq), RPMA_E_SHARED_CHANNEL);

  ASSERT_EQ(rpma_recv(conn, nullptr, 0, 0, nullptr), 0);
  there([](End& end) { end.connection.send({}).or_throw(); });
  ASSERT_TRUE(readable(completions, kDeadline));
  ASSERT_EQ(rpma_conn_wait(conn, 0, &ready, &is_rcq), 0);
  rpma_completion done{};
  EXPECT_TRUE(is_rcq && rpma_cq_get_completion(ready, &done) == 0 && done.op == RPMA_OP_RECV);
}

}  // namespace
}  // namespace hv::test
