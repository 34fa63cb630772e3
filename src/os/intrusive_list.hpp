#pragma once

#include <sys/queue.h>

namespace hv::os {

// A list whose nodes are members of other objects, so that it never allocates. Its owner's lock
// guards it, and the hooks that are in it.
template <class Item>
class IntrusiveList {
 public:
  // One item's place in one list. It must be erased before it is destroyed.
  struct Hook {
    explicit Hook(Item& listed) : item(listed) {}
    Hook(const Hook&) = delete;
    Hook& operator=(const Hook&) = delete;

    // Null at the end of the list.
    [[nodiscard]] Hook* next() const { return TAILQ_NEXT(this, links_); }

    Item& item;

   private:
    friend class IntrusiveList;
    TAILQ_ENTRY(Hook) links_{};
  };

  IntrusiveList() = default;
  IntrusiveList(const IntrusiveList&) = delete;
  IntrusiveList& operator=(const IntrusiveList&) = delete;

  [[nodiscard]] bool empty() const { return TAILQ_EMPTY(&head_); }
  // Null if the list is empty.
  [[nodiscard]] Hook* first() const { return TAILQ_FIRST(&head_); }

  void push_front(Hook& hook) { TAILQ_INSERT_HEAD(&head_, &hook, links_); }
  void push_back(Hook& hook) { TAILQ_INSERT_TAIL(&head_, &hook, links_); }
  void erase(Hook& hook) { TAILQ_REMOVE(&head_, &hook, links_); }

 private:
  TAILQ_HEAD(Head, Hook) head_ = TAILQ_HEAD_INITIALIZER(head_);
};

}  // namespace hv::os
