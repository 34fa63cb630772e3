// A queue pair. qp.cpp has its life and states, and qp_post.cpp its data path.
#pragma once

#include "base/opcodes.hpp"
#include "transport/rules/retry_timer.hpp"
#include "verbs/cq.hpp"
#include "verbs/srq.hpp"
#include "verbs/xrcd.hpp"

namespace hv::verbs {

class RequestBuilder;

// Newer headers add slots to the end of ibv_qp_ex, which has no size field.
struct QpHandle {
  ibv_qp_ex ex;
  std::array<void*, 8> newer;
};

class Qp : public QpHandle, public Object {
 public:
  using Struct = ibv_qp;
  static constexpr const char* kKind = "qp";

  // Writes what it grants back to `init.cap`.
  Qp(Context& opened, ibv_qp_init_attr_ex& init);
  ~Qp() override;

  static Qp& of(void* handle) { return static_cast<Qp&>(*static_cast<QpHandle*>(handle)); }
  ibv_qp* base() { return &ex.qp_base; }
  [[nodiscard]] uint32_t number() const { return qpn_; }
  [[nodiscard]] ibv_qp_type type() const { return type_; }
  [[nodiscard]] uint64_t opcodes() const { return opcodes_; }
  [[nodiscard]] uint32_t pd_number() const { return pd_number_; }
  [[nodiscard]] const ibv_qp_cap& cap() const { return cap_; }
  [[nodiscard]] ibv_qp_state state() const { return record_.load_state(); }
  [[nodiscard]] Cq& send_cq() const { return *send_cq_; }
  [[nodiscard]] bool signals(const ibv_send_wr& wr) const {
    return signal_all_ || (wr.send_flags & IBV_SEND_SIGNALED);
  }
  [[nodiscard]] shm::QpStatistics& statistics() const { return record_.statistics; }
  [[nodiscard]] Cq& recv_cq() const { return *recv_cq_; }
  [[nodiscard]] Xrcd* xrcd() const { return xrcd_; }
  [[nodiscard]] Srq* srq() const { return srq_; }
  // Null unless the QP was made for the ibv_wr_ calls.
  [[nodiscard]] RequestBuilder* builder() const { return builder_.get(); }

  void modify(const ibv_qp_attr& wanted, uint32_t mask);
  void query(ibv_qp_attr& attr, ibv_qp_init_attr& init);

  int post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  // The same for a caller that has taken the send lock, which this gives up.
  int post_and_unlock(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  // Posts the whole list, or nothing.
  int post_all(ibv_send_wr* list);
  static int post_recv(ibv_qp* handle, ibv_recv_wr* wr, ibv_recv_wr** bad_wr);

  Observers<QpObserver> observers;
  // Its multicast groups. Guarded by the control mutex.
  std::map<os::Address, Object*> attachments;
  // Those that get its events. Only ibv_open_qp adds any, under the control mutex.
  std::vector<Qp*> handles{this};

  os::QueueLock own_send_lock;  // Never taken if there are observers.

  // For the background thread.
  void attend();
  void lose(const Cq& overrun);
  void fail(std::optional<ibv_event_type> event);
  void forget(queue::Token token);
  void reopen_path(uint32_t block);
  // Moves it to the error state, and leaves the rest to that thread. The caller may hold any lock.
  void fail_soon();

  // For the holder of send_lock().
  [[nodiscard]] os::QueueLock& send_lock() const { return send_lock_; }
  void ring_doorbell(bool asleep);
  // Tries the waiting sends again. True if the program has polled since the background thread did.
  bool retry(bool polling);
  ibv_qp_attr& attributes() { return attr_; }

  // For the fast path: true if check_send() would pass a request whose opcode the QP has, behind
  // `ahead` others, and it has one SGE.
  [[nodiscard]] bool takes_simply(const ibv_send_wr& wr, uint32_t ahead = 0) const {
    return wr.num_sge == 1 && (ahead == 0 ? !sends_.is_full() : sends_.room() > ahead) &&
           (!(wr.send_flags & IBV_SEND_INLINE) || wr.sg_list->length <= cap_.max_inline_data);
  }
  [[nodiscard]] bool has_waiting_sends() const { return sends_.waiting(); }
  // Posts such a request as one that has been executed. If it is signaled, the caller holds the
  // send CQ's lock.
  void post_done(const ibv_send_wr& wr, ibv_wr_opcode opcode, uint32_t length, bool signaled) {
    const uint32_t count = sends_.count_done();
    statistics().sent_bytes.add(length);
    if (!signaled) return;
    record_.sends.signaled = count;
    send_cq_->complete(send_completion(wr.wr_id, opcode, count, length));
  }
  // While the peer works on its reply.
  void prepare_receive() const {
    if (own_receives_) own_receives_->fetch_upcoming();
  }
  DirectPoster* direct = nullptr;  // While the path has one open.

  // For Path::execute(). `publish()` shows the request to its target, and gives an Outcome. Its own
  // completion is made under the same lock, since programs expect it before that of a reply.
  template <class Publish>
  Outcome complete_with(const ibv_send_wr& wr, Publish publish) {
    const SendCqLock held(*this);
    if (const Outcome outcome = publish(); !outcome.done()) return outcome;
    succeed(wr, sends_.finished() + 1);
    return {Outcome::Kind::kCompleted};
  }

  // For a path that has several requests under way. The outcome is kDone or kFailed.
  const ibv_send_wr* unfinished(uint32_t n) {
    const ibv_send_wr* wr = sends_.waiting(n);
    // A local request runs when it is the oldest, and those behind it wait until then.
    return !wr || is_local(wr->opcode) || (observers && !admitted(n)) ? nullptr : wr;
  }
  void finish_oldest(const Outcome& outcome);
  // These two are about the oldest unfinished request.
  void note_retry(const Outcome& outcome);
  void note_drop(const Fault& fault);

  // For a CQ of this QP, under its lock.
  void follow_cq(const Cq& cq);

  template <class Use>
  auto with_receives(Use use) {
    const std::lock_guard held(receive_lock_);
    return use(*receives_);
  }

  void retire_request(const queue::Completion& completion) {
    if (!completion.is_receive()) return sends_.retire(completion.send_count);
    if (const uint8_t status = completion.cqe.status; status == IBV_WC_SUCCESS) [[likely]] {
      statistics().received_bytes.add(completion.cqe.byte_len);
    } else if (status != IBV_WC_WR_FLUSH_ERR) {
      statistics().receive_errors.add();
    }
    with_receives([&](queue::ReceiveQueue& queue) { queue.release(completion.cqe.wqe); });
  }

 private:
  class AllLocks;

  // Takes the send CQ's lock, unless the holder of the send lock has it already.
  class SendCqLock {
   public:
    explicit SendCqLock(Qp& qp) : qp_(qp), taken_(!std::exchange(qp.has_send_cq_lock_, true)) {
      if (taken_) qp.send_cq_->lock.lock();
    }
    ~SendCqLock() {
      if (taken_) qp_.has_send_cq_lock_ = false, qp_.send_cq_->lock.unlock();
    }
    SendCqLock(const SendCqLock&) = delete;
    SendCqLock& operator=(const SendCqLock&) = delete;

   private:
    Qp& qp_;
    bool taken_;
  };

  // Why the first waiting request waits, and until when it may.
  struct Stall {
    Outcome::Kind kind = Outcome::Kind::kDone;
    transport::RetryTimer timer;
    os::Instant next_retry;
    os::Instant last_try;
  };

  void retire() override;
  void change_state(ibv_qp_state from, const ibv_qp_attr& next, uint32_t mask);
  void revoke(ibv_qp_state state);
  void set_state(ibv_qp_state state);
  Grace await_requesters(os::Instant deadline, std::unique_lock<std::mutex>* control);
  void leave_behind(std::vector<Straggler> stragglers);
  void make_receive_queue();
  void fill_entry(shm::StateWord word);
  void begin_generation();
  void settle_error();
  [[nodiscard]] shm::Progress& progress() const {
    return record_.progress[record_.load_word().incarnation()];
  }
  void flush_receives();
  void serve_flush();
  void raise(ibv_event_type event);

  [[nodiscard]] int check_send(const ibv_send_wr& wr, uint32_t ahead) const;
  [[nodiscard]] int refuse_send(const ibv_send_wr& wr, int error, const Fault& fault) const;
  int post_observed(const ibv_send_wr*& wr);
  Outcome admit(uint32_t count);
  bool admitted(uint32_t n);
  void submit(const ibv_send_wr& wr);
  bool run(const ibv_send_wr& wr, uint32_t count, bool asleep);
  void run_waiting(bool asleep);
  void push() {
    if (sends_.waiting()) [[unlikely]]
      path_->push();
  }
  int post_generally(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  void wait_until(os::Instant now, os::Instant deadline, bool fresh);
  void stop_waiting();
  int post_receives_generally(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  void note_drained();
  bool conclude(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome);
  bool wait_or_fail(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome);
  void succeed(const ibv_send_wr& wr, uint32_t count);
  void complete_send(const ibv_send_wr& wr, uint32_t count, uint8_t status, Reason reason);
  [[nodiscard]] queue::Completion send_completion(uint64_t wr_id, ibv_wr_opcode opcode,
                                                  uint32_t count, uint32_t length) const {
    return {.wr_id = wr_id,
            .sends = &record_.sends,
            .send_count = count,
            .cqe = {.byte_len = length,
                    .src_qp = qpn_,
                    .qp_tag = static_cast<uint16_t>(index_),
                    .opcode = completion_opcode(opcode),
                    .flags = static_cast<uint8_t>(has_immediate(opcode) ? IBV_WC_WITH_IMM : 0)}};
  }

  const ibv_qp_type type_;
  const ibv_qp_cap cap_;
  const uint64_t opcodes_;
  const bool signal_all_;
  std::unique_ptr<Cq> own_cq_;  // A receiving XRC QP is given none, but needs its lock.
  Hold<Xrcd> xrcd_;
  Hold<Pd> pd_;
  Hold<Cq> send_cq_;
  Hold<Cq> recv_cq_;
  Hold<Srq> srq_;
  PooledNumber index_;
  const uint32_t qpn_;
  const uint32_t pd_number_;
  shm::QpRecord& record_;

  // Observers follow a request from its post to its poll, so with them the CQ's lock is the send
  // lock.
  os::QueueLock& send_lock_ = driver().observers ? send_cq_->lock : own_send_lock;
  os::QueueLock own_receive_lock_;
  os::QueueLock& receive_lock_ = srq_ ? srq_->lock : own_receive_lock_;

  // Guarded by the send lock.
  queue::SendQueue sends_;
  std::unique_ptr<Path> path_;
  Stall stall_;
  bool has_send_cq_lock_ = &send_lock_ != &own_send_lock;
  bool drain_wanted_ = false;
  bool polled_ = false;  // A poll has tried the waiting sends since the background thread did.
  WaitList::Hook in_device_{*this};
  WaitList::Hook in_send_cq_{*this};
  WaitList::Hook in_recv_cq_{*this};
  // Guarded by the receive lock.
  std::unique_ptr<queue::ReceiveQueue> own_receives_;
  queue::ReceiveQueue* receives_ = nullptr;  // That, or the SRQ's.
  bool posts_plainly_ = false;               // A post to the receive queue needs no more than room.
  // Changed under all of the QP's locks.
  ibv_qp_attr attr_{};
  bool flushing_ = false;  // In the error state, and no requester is at work here any more.

  // Guarded by the control mutex.
  bool established_raised_ = false;
  os::Duration settle_delay_{};

  std::mutex modifying_;
  bool retired_ = false;
  std::unique_ptr<RequestBuilder> builder_;
  TableEntry<Qp> table_entry_;
};

}  // namespace hv::verbs
