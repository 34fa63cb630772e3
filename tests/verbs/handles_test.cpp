// Control calls on what is no object, or on one whose struct the program has overwritten.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <functional>
#include <thread>

#include "support/peer.hpp"

namespace hv::test {
namespace {

// A call, and the errno that it gives.
template <class T>
using Use = std::function<int(T*)>;

class Handles : public testing::Test {
 protected:
  // `destroy` gives ENOENT, and each of the `uses` EINVAL, for every bad form of the object. The
  // object then still works, and can be destroyed once.
  template <class T>
  void expect_refusals(T* object, int (*destroy)(T*), const std::vector<Use<T>>& uses) {
    ASSERT_NE(object, nullptr);
    const auto refused = [&](const char* form, T* bad, int undestroyed = ENOENT) {
      EXPECT_EQ(destroy(bad), undestroyed) << form;
      EXPECT_EQ(errno, undestroyed) << form;
      for (size_t i = 0; i < uses.size(); ++i) EXPECT_EQ(uses[i](bad), EINVAL) << form << ", " << i;
    };
    if constexpr (requires { object->handle; }) {
      object->handle ^= 0xdeadbeef;
      refused("another handle", object);
      object->handle ^= 0xdeadbeef;
    }
    object->context = other_context;
    refused("another context", object);
    object->context = self.context;
    T copy = *object;
    refused("a copy", &copy);
    refused("another kind", reinterpret_cast<T*>(other_context.get()));
    // The header's inline functions follow the pointer before the library sees it.
    if constexpr (!std::is_same_v<T, ibv_mw> && !std::is_same_v<T, ibv_dm> &&
                  !std::is_same_v<T, ibv_td> && !std::is_same_v<T, ibv_xrcd>) {
      refused("null", nullptr, EINVAL);
      refused("unmapped", reinterpret_cast<T*>(64));
    }
    for (size_t i = 0; i < uses.size(); ++i) EXPECT_EQ(uses[i](object), 0) << i;
    EXPECT_EQ(destroy(object), 0);
  }

  template <class T>
  int create_qp_with(T* ibv_qp_init_attr::*field, T* value) {
    ibv_qp_init_attr initial = self.qp_init_attributes();
    initial.*field = value;
    return refusal(ibv_create_qp(self.pd, &initial));
  }

  // For an argument that may be null.
  template <class T>
  static Use<T> if_given(const Use<T>& use) {
    return [use](T* object) { return object ? use(object) : EINVAL; };
  }

  Endpoint self{{.type = IBV_QPT_UD}};
  Owned<ibv_context> other_context = open_device();
};

TEST_F(Handles, OfPds) {
  ibv_qp_init_attr qp = self.qp_init_attributes();
  ibv_srq_init_attr srq{.attr = {1, 1}};
  ibv_ah_attr path = self.path_to(self.card());
  expect_refusals<ibv_pd>(
      ibv_alloc_pd(self.context), ibv_dealloc_pd,
      {[&](ibv_pd* pd) { return refusal(ibv_reg_mr(pd, self.buffer.data(), 8, 0)); },
       [&](ibv_pd* pd) { return refusal(ibv_create_qp(pd, &qp)); },
       [&](ibv_pd* pd) { return refusal(ibv_create_srq(pd, &srq)); },
       [&](ibv_pd* pd) { return refusal(ibv_create_ah(pd, &path)); },
       [&](ibv_pd* pd) {
         const auto mr = register_memory(self.pd, self.buffer.all());
         return ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, pd, nullptr, 0, 0) == 0 ? 0 : errno;
       },
       [&](ibv_pd* pd) { return refusal(self.context->ops.alloc_mw(pd, IBV_MW_TYPE_1)); },
       [&](ibv_pd* pd) {
         ibv_parent_domain_init_attr parent{.pd = pd};
         return refusal(ibv_alloc_parent_domain(self.context, &parent));
       }});
}

TEST_F(Handles, OfMrsWindowsAndAhs) {
  expect_refusals<ibv_mr>(
      ibv_reg_mr(self.pd, self.buffer.data(), 8, 0), ibv_dereg_mr, {[](ibv_mr* mr) {
        return ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, 0) == 0 ? 0
                                                                                         : errno;
      }});
  expect_refusals<ibv_mw>(ibv_alloc_mw(self.pd, IBV_MW_TYPE_2), self.context->ops.dealloc_mw, {});
  ibv_ah_attr path = self.path_to(self.card());
  expect_refusals<ibv_ah>(ibv_create_ah(self.pd, &path), ibv_destroy_ah, {});
}

TEST_F(Handles, OfCqsAndChannels) {
  expect_refusals<ibv_cq>(
      ibv_create_cq(self.context, 1, nullptr, nullptr, 0), ibv_destroy_cq,
      {[](ibv_cq* cq) { return ibv_resize_cq(cq, 2); },
       [&](ibv_cq* cq) { return create_qp_with(&ibv_qp_init_attr::send_cq, cq); },
       [&](ibv_cq* cq) { return create_qp_with(&ibv_qp_init_attr::recv_cq, cq); }});
  expect_refusals<ibv_comp_channel>(
      ibv_create_comp_channel(self.context), ibv_destroy_comp_channel,
      {if_given<ibv_comp_channel>([&](ibv_comp_channel* channel) {
        return refusal(ibv_create_cq(self.context, 1, nullptr, channel, 0));
      })});
  ++self.cq->handle;
  EXPECT_EQ(ibv_req_notify_cq(self.cq, 0), EINVAL);
  --self.cq->handle;
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  EXPECT_EQ(ibv_get_cq_event(nullptr, &cq, &context), -1);
}

TEST_F(Handles, OfQpsAndSrqs) {
  ibv_qp_init_attr initial = self.qp_init_attributes();
  ibv_qp_attr attributes{};
  const ibv_gid group{.raw = {0xff, 0x0e}};
  expect_refusals<ibv_qp>(
      ibv_create_qp(self.pd, &initial), ibv_destroy_qp,
      {[&](ibv_qp* qp) { return ibv_query_qp(qp, &attributes, IBV_QP_STATE, &initial); },
       [](ibv_qp* qp) { return set_state(qp, IBV_QPS_RESET); },
       [&](ibv_qp* qp) { return ibv_attach_mcast(qp, &group, 0); },
       [&](ibv_qp* qp) { return ibv_detach_mcast(qp, &group, 0); }});
  ibv_srq_init_attr queue{.attr = {1, 1}};
  expect_refusals<ibv_srq>(
      ibv_create_srq(self.pd, &queue), ibv_destroy_srq,
      {[&](ibv_srq* srq) { return ibv_query_srq(srq, &queue.attr); },
       [&](ibv_srq* srq) { return ibv_modify_srq(srq, &queue.attr, IBV_SRQ_LIMIT); },
       if_given<ibv_srq>(
           [&](ibv_srq* srq) { return create_qp_with(&ibv_qp_init_attr::srq, srq); })});
}

TEST_F(Handles, OfDomainsAndDeviceMemory) {
  const verbs_context& slots = *verbs_get_ctx(self.context);
  ibv_td_init_attr threads{};
  expect_refusals<ibv_td>(ibv_alloc_td(self.context, &threads), slots.dealloc_td, {[&](ibv_td* td) {
                            ibv_parent_domain_init_attr parent{.pd = self.pd, .td = td};
                            return refusal(ibv_alloc_parent_domain(self.context, &parent));
                          }});
  ibv_xrcd_init_attr domain{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  expect_refusals<ibv_xrcd>(
      ibv_open_xrcd(self.context, &domain), slots.close_xrcd, {[&](ibv_xrcd* xrcd) {
        ibv_qp_init_attr_ex target{
            .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
        return refusal(ibv_create_qp_ex(self.context, &target));
      }});
  ibv_alloc_dm_attr memory{.length = 64};
  expect_refusals<ibv_dm>(
      ibv_alloc_dm(self.context, &memory), slots.free_dm, {[&](ibv_dm* dm) {
        return refusal(ibv_reg_dm_mr(self.pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED));
      }});
}

TEST_F(Handles, OfWhatHasBeenDestroyed) {
  ibv_pd* pd = ibv_alloc_pd(other_context);
  ibv_cq* cq = ibv_create_cq(other_context, 1, nullptr, nullptr, 0);
  ASSERT_EQ(ibv_dealloc_pd(pd), 0);
  EXPECT_EQ(ibv_dealloc_pd(pd), ENOENT);
  ibv_context* closed = other_context;
  other_context.reset();
  EXPECT_EQ(ibv_destroy_cq(cq), ENOENT);

  for (ibv_context* context : {closed, static_cast<ibv_context*>(nullptr)}) {
    ibv_device_attr limits{};
    ibv_gid gid{};
    ibv_async_event event{};
    EXPECT_EQ(refusal(ibv_alloc_pd(context)), EINVAL);
    EXPECT_EQ(refusal(ibv_create_cq(context, 1, nullptr, nullptr, 0)), EINVAL);
    EXPECT_EQ(ibv_query_device(context, &limits), EINVAL);
    EXPECT_EQ(ibv_query_gid(context, 1, 0, &gid), -1);
    EXPECT_EQ(ibv_get_async_event(context, &event), -1);
    EXPECT_EQ(ibv_close_device(context), -1);
  }
}

TEST_F(Handles, AreKnownInAChildThatWasForkedWhileTheyChanged) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's allocator may stay locked in the child";
#endif
  const std::jthread churn([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) own(ibv_alloc_pd(self.context)).reset();
  });
  for (int round = 0; round < 30; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      ibv_device_attr limits{};
      const bool right = ibv_dealloc_pd(self.pd) == EINVAL &&
                         ibv_query_device(self.context, &limits) == 0 &&
                         ibv_close_device(self.context) == 0;
      _exit(right ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace hv::test
