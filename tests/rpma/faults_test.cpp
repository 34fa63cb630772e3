// Set-up and tear-down with each step failing in turn. This program stands in front of verbs,
// librdmacm and operator new, so the library is the one that is installed.
#include <dlfcn.h>
#include <librpma.h>
#include <rdma/rdma_cma.h>

#include <climits>
#include <set>

#include "rpma/pair.hpp"

namespace hv::test {
namespace {

// One thread's view of the library's calls.
struct Watch {
  int fail_at = 0;          // The step to fail, from 1.
  int steps = 0;            // Those that can fail, so far.
  bool fail_rest = false;   // Also fail every later call, with another errno.
  const char* failed = "";  // The first that was failed.
  int objects = 0;          // Made and not destroyed.
  int blocks = 0;           // Allocated and not freed.
  int cq_size = 0;          // The latest that was asked for.
  int acknowledgements = 0;
  int pin_error = 0;                   // Plays a device with paging on demand, and no pinning.
  std::array<const void*, 64> made{};  // The living objects, oldest first.
  int out_of_order = 0;                // Destructions of an object that was not the newest.
};

thread_local Watch* watch = nullptr;

// Sets the watch. Null hides what verbs and librdmacm do within their own calls.
class Watching {
 public:
  explicit Watching(Watch* now) : before_(std::exchange(watch, now)) {}
  ~Watching() { watch = before_; }

 private:
  Watch* before_;
};

bool step_fails(const char* name) {
  if (!watch) return false;
  const int step = ++watch->steps;
  if (step == watch->fail_at) watch->failed = name;
  const bool fails = step == watch->fail_at || (watch->fail_rest && step > watch->fail_at);
  if (fails) errno = step == watch->fail_at ? EIO : EBUSY;
  return fails;
}

bool pinning_fails(unsigned access) {
  if (!watch || watch->pin_error == 0 || (access & IBV_ACCESS_ON_DEMAND)) return false;
  errno = watch->pin_error;
  return true;
}

void note_made(const void* object) {
  if (watch && object) watch->made.at(watch->objects++) = object;
}

void note_destroyed(const void* object) {
  if (!watch) return;
  const auto living = std::span(watch->made).first(watch->objects--);
  if (living.empty() || living.back() != object) ++watch->out_of_order;
  static_cast<void>(std::remove(living.begin(), living.end(), object));
}

template <class Result, class... Arguments>
Result real(const char* name, Arguments... arguments) {
  const Watching hidden(nullptr);
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

template <class Object, class... Arguments>
Object* make(const char* name, Arguments... arguments) {
  if (step_fails(name)) return nullptr;
  auto* object = real<Object*>(name, arguments...);
  note_made(object);
  return object;
}

template <class... Arguments>
int step(const char* name, Arguments... arguments) {
  return step_fails(name) ? -1 : real<int>(name, arguments...);
}

// The step is taken all the same, since nobody could make up for it.
template <class... Arguments>
int last_step(const char* name, Arguments... arguments) {
  const int result = real<int>(name, arguments...);
  return step_fails(name) ? -1 : result;
}

int destroy(const char* name, void* object) {
  note_destroyed(object);
  return last_step(name, object);
}

void dispose(const char* name, void* object, const void* noted) {
  note_destroyed(noted);
  real<void>(name, object);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* device) { return make<ibv_pd>(__func__, device); }
int ibv_dealloc_pd(ibv_pd* pd) { return destroy(__func__, pd); }
ibv_mr*(ibv_reg_mr)(ibv_pd* pd, void* address, size_t size, int access) {
  if (pinning_fails(access)) return nullptr;
  return make<ibv_mr>(__func__, pd, address, size, access & ~IBV_ACCESS_ON_DEMAND);
}
ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t size, uint64_t iova, unsigned access) {
  if (pinning_fails(access)) return nullptr;
  return make<ibv_mr>(__func__, pd, address, size, iova, access & ~IBV_ACCESS_ON_DEMAND);
}
int ibv_dereg_mr(ibv_mr* mr) { return destroy(__func__, mr); }
ibv_comp_channel* ibv_create_comp_channel(ibv_context* device) {
  return make<ibv_comp_channel>(__func__, device);
}
int ibv_destroy_comp_channel(ibv_comp_channel* channel) { return destroy(__func__, channel); }
ibv_cq* ibv_create_cq(ibv_context* device, int size, void* context, ibv_comp_channel* channel,
                      int vector) {
  if (watch) watch->cq_size = size;
  return make<ibv_cq>(__func__, device, size, context, channel, vector);
}
int ibv_destroy_cq(ibv_cq* cq) { return destroy(__func__, cq); }
void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
  if (watch) ++watch->acknowledgements;
  real<void>(__func__, cq, count);
}
ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* attributes) {
  return make<ibv_srq>(__func__, pd, attributes);
}
int ibv_destroy_srq(ibv_srq* srq) { return destroy(__func__, srq); }

rdma_event_channel* rdma_create_event_channel() { return make<rdma_event_channel>(__func__); }
void rdma_destroy_event_channel(rdma_event_channel* channel) {
  dispose(__func__, channel, channel);
}
int rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* hints,
                     rdma_addrinfo** found) {
  const int result = step(__func__, node, service, hints, found);
  if (result == 0 && watch) ++watch->blocks;
  return result;
}
void rdma_freeaddrinfo(rdma_addrinfo* found) {
  if (watch) --watch->blocks;
  real<void>(__func__, found);
}
int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context,
                   rdma_port_space space) {
  const int result = step(__func__, channel, id, context, space);
  if (result == 0) note_made(*id);
  return result;
}
int rdma_destroy_id(rdma_cm_id* id) { return destroy(__func__, id); }
int rdma_create_qp_ex(rdma_cm_id* id, ibv_qp_init_attr_ex* attributes) {
  const int result = step(__func__, id, attributes);
  if (result == 0) note_made(id->qp);
  return result;
}
void rdma_destroy_qp(rdma_cm_id* id) { dispose(__func__, id, id->qp); }
int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  const int result = step(__func__, channel, event);
  if (result == 0 && (*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST) note_made((*event)->id);
  return result;
}
int rdma_ack_cm_event(rdma_cm_event* event) { return last_step(__func__, event); }
int rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
  const int result = step(__func__, id, channel);
  // From here on the id depends on the channel, and counts as the newer of the two.
  if (result == 0 && watch)
    std::swap(watch->made[watch->objects - 2], watch->made[watch->objects - 1]);
  return result;
}
int rdma_bind_addr(rdma_cm_id* id, sockaddr* address) { return step(__func__, id, address); }
int rdma_listen(rdma_cm_id* id, int backlog) { return step(__func__, id, backlog); }
int rdma_resolve_addr(rdma_cm_id* id, sockaddr* from, sockaddr* to, int timeout) {
  return step(__func__, id, from, to, timeout);
}
int rdma_resolve_route(rdma_cm_id* id, int timeout) { return step(__func__, id, timeout); }
int rdma_connect(rdma_cm_id* id, rdma_conn_param* given) { return step(__func__, id, given); }
int rdma_accept(rdma_cm_id* id, rdma_conn_param* given) { return step(__func__, id, given); }
int rdma_disconnect(rdma_cm_id* id) { return step(__func__, id); }
int rdma_reject(rdma_cm_id* id, const void* data, uint8_t size) {
  return last_step(__func__, id, data, size);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace hv::test

void* operator new(size_t size, std::align_val_t alignment) {
  using namespace hv::test;
  if (watch && !watch->fail_rest && step_fails("new")) throw std::bad_alloc();
  if (watch) ++watch->blocks;
  void* block = nullptr;
  if (posix_memalign(&block, std::max(sizeof block, static_cast<size_t>(alignment)), size) != 0) {
    throw std::bad_alloc();
  }
  return block;
}
void* operator new(size_t size) { return operator new (size, std::align_val_t{16}); }
void* operator new(size_t size, const std::nothrow_t&) noexcept { return malloc(size); }
void operator delete(void* block) noexcept {
  if (hv::test::watch && block) --hv::test::watch->blocks;
  free(block);
}
void operator delete(void* block, size_t) noexcept { operator delete(block); }
void operator delete(void* block, std::align_val_t) noexcept { operator delete(block); }
void operator delete(void* block, size_t, std::align_val_t) noexcept { operator delete(block); }

namespace hv::test {
namespace {

// All that a C program can make. The first error ends the set-up, and none ends the tear-down.
struct Program {
  void set_up(Side side, const char* port) {
    ibv_context* device = nullptr;
    const auto type = static_cast<rpma_util_ibv_context_type>(side);
    static_cast<void>(ok(rpma_utils_get_ibv_context(address(), type, &device)) &&
                      ok(rpma_peer_new(device, &peer)) &&
                      ok(rpma_mr_reg(peer, &memory, sizeof memory, RPMA_MR_USAGE_RECV, &mr)) &&
                      ok(rpma_srq_new(peer, nullptr, &srq)) && ok(rpma_conn_cfg_new(&cfg)) &&
                      ok(rpma_conn_cfg_set_rcq_size(cfg, 4)) &&
                      (side == Side::kLocal
                           ? ok(rpma_ep_listen(peer, address(), port, &ep))
                           : ok(rpma_conn_req_new(peer, address(), port, cfg, &req))));
  }

  void connect() {
    rpma_conn_event event{};
    static_cast<void>((!ep || ok(rpma_ep_next_conn_req(ep, cfg, &req))) &&
                      ok(rpma_conn_req_connect(&req, nullptr, &conn)) &&
                      ok(rpma_conn_next_event(conn, &event)) && ok(rpma_conn_disconnect(conn)));
  }

  void tear_down() {
    ok(rpma_conn_delete(&conn));
    ok(rpma_conn_req_delete(&req));
    ok(rpma_ep_shutdown(&ep));
    ok(rpma_conn_cfg_delete(&cfg));
    ok(rpma_srq_delete(&srq));
    ok(rpma_mr_dereg(&mr));
    ok(rpma_peer_delete(&peer));
  }

  bool ok(int code) {
    if (error == 0) error = code;
    return code == 0;
  }

  int error = 0;
  uint64_t memory = 0;
  rpma_peer* peer = nullptr;
  rpma_mr_local* mr = nullptr;
  rpma_srq* srq = nullptr;
  rpma_conn_cfg* cfg = nullptr;
  rpma_ep* ep = nullptr;
  rpma_conn_req* req = nullptr;
  rpma_conn* conn = nullptr;
};

// Two verbs go through the device's table of functions.
class Faults : public Pair {
 protected:
  void SetUp() override {
    rpma_log_set_threshold(RPMA_LOG_THRESHOLD, RPMA_LOG_DISABLED);
    prepare();
    device_ = verbs_get_ctx(find_device(address(), Side::kLocal));
    arm_ = std::exchange(device_->context.ops.req_notify_cq, [](ibv_cq* cq, int solicited) {
      return step_fails("ibv_req_notify_cq") ? EIO : arm_(cq, solicited);
    });
    query_ =
        std::exchange(device_->query_device_ex, [](auto* device, auto* in, auto* out, auto size) {
          if (step_fails("ibv_query_device_ex")) return EIO;
          const int result = query_(device, in, out, size);
          if (watch && watch->pin_error != 0) out->odp_caps = {IBV_ODP_SUPPORT, {~0U}};
          return result;
        });
  }

  void TearDown() override {
    device_->context.ops.req_notify_cq = arm_;
    device_->query_device_ex = query_;
  }

  // Fails each step of `run` in turn, and returns the names of those steps.
  template <class Run>
  std::set<std::string> fail_each_step(Run run) {
    std::set<std::string> names;
    for (int at = 1;; ++at) {
      Watch seen{.fail_at = at};
      Program program;
      run(program, seen);
      const std::string name = seen.failed;
      SCOPED_TRACE("step " + std::to_string(at) + ", " + name);
      EXPECT_EQ(seen.objects, 0);
      EXPECT_EQ(seen.blocks, 0);
      // An id that has not moved yet is older than its channel.
      EXPECT_EQ(seen.out_of_order, name == "rdma_migrate_id" ? 1 : 0);
      if (name.empty()) {
        EXPECT_EQ(program.error, 0);
        return names;
      }
      // The id that finds a device has served its purpose by the time that it is destroyed.
      if (name != "rdma_destroy_id" || names.contains(name)) {
        EXPECT_EQ(program.error, name == "new" ? RPMA_E_NOMEM : RPMA_E_PROVIDER);
      }
      names.insert(name);
    }
  }

 private:
  verbs_context* device_ = nullptr;
  static inline decltype(ibv_context_ops::req_notify_cq) arm_;
  static inline decltype(verbs_context::query_device_ex) query_;
};

TEST_F(Faults, TheActiveSideLeaksNothing) {
  const auto names = fail_each_step([&](Program& program, Watch& seen) {
    {
      const Watching watching(&seen);
      program.set_up(Side::kRemote, port.c_str());
    }
    // The request goes out unless the very next step fails.
    const bool arrives = program.error == 0 && seen.fail_at != seen.steps + 1;
    if (arrives) {
      start_there([](End& end) {
        end.connection = need(end.listener.next({}, kDeadline));
        end.connection.start();
      });
    }
    {
      const Watching watching(&seen);
      if (program.error == 0) program.connect();
    }
    if (arrives) other.result();
    const Watching watching(&seen);
    program.tear_down();
  });
  EXPECT_GE(names.size(), 25);
  EXPECT_TRUE(names.contains("rdma_connect") && names.contains("ibv_dealloc_pd"));
}

TEST_F(Faults, ThePassiveSideLeaksNothing) {
  const auto names = fail_each_step([&](Program& program, Watch& seen) {
    // The C interface cannot tell which port it was given, so borrow the number of a free one.
    const uint16_t free_port = Listener(here->peer, address(), "0").port();
    const std::string number = std::to_string(free_port);
    {
      const Watching watching(&seen);
      program.set_up(Side::kLocal, number.c_str());
    }
    if (program.error == 0) {
      there([free_port](End& end) {
        end.connection = Connection(end.peer, address(), std::to_string(free_port));
        end.connection.start();
      });
      start_there([](End& end) { end.connection.next_event(kDeadline); });
    }
    const bool started = program.error == 0;
    {
      const Watching watching(&seen);
      if (started) program.connect();
      program.tear_down();
    }
    if (started) other.result();
  });
  EXPECT_GE(names.size(), 25);
  EXPECT_TRUE(names.contains("rdma_accept") && names.contains("ibv_dealloc_pd"));
}

TEST_F(Faults, TearDownGoesOnAndReportsItsFirstError) {
  Watch seen;
  Connection connection;
  {
    const Watching watching(&seen);
    connection = Connection(Peer(address(), Side::kLocal), address(), port, {.rcq_size = 4});
  }
  seen.fail_at = seen.steps + 1;
  seen.fail_rest = true;
  const Error error = error_of([&] {
    const Watching watching(&seen);
    connection.close();
  });
  EXPECT_TRUE(std::string(error.what()).starts_with("ibv_destroy_cq")) << error.what();
  EXPECT_EQ(error.cause(), std::errc::io_error);
  EXPECT_EQ(seen.objects, 0);
  EXPECT_FALSE(connection);
}

TEST_F(Faults, CqSizesAreClampedToIntMax) {
  for (const ConnectionConfig& config :
       {ConnectionConfig{.cq_size = UINT32_MAX}, ConnectionConfig{.rcq_size = INT_MAX + 1U}}) {
    Watch seen;
    const Watching watching(&seen);
    EXPECT_ERROR(Errc::kProvider, Connection(here->peer, address(), port, config));
    EXPECT_EQ(seen.cq_size, INT_MAX);
  }
}

TEST_F(Faults, MemoryThatCannotBePinnedIsRegisteredOnDemand) {
  Watch seen{.pin_error = EOPNOTSUPP};
  const Watching watching(&seen);
  EXPECT_TRUE(LocalRegion(here->peer, here->region.bytes(), Usage::kWriteDestination));
  seen.pin_error = EFAULT;
  EXPECT_TRUE(LocalRegion(here->peer, here->region.bytes(), kAnyUsage));
  EXPECT_ERROR(Errc::kProvider, LocalRegion(here->peer, here->region.bytes(), Usage::kSend));
}

TEST_F(Faults, EventsAreAcknowledgedInBatches) {
  dial();
  Watch seen;
  {
    const Watching watching(&seen);
    for (int i = 0; i < 200; ++i) {
      ASSERT_TRUE(here->connection.write({}, {}));
      ASSERT_TRUE(here->connection.cq().wait(kOneEvent));
      ASSERT_TRUE(here->next().ok());
    }
  }
  EXPECT_EQ(seen.acknowledgements, 3);
  here->connection.close();  // It would wait for ever for an event left unacknowledged.
}

}  // namespace
}  // namespace hv::test
