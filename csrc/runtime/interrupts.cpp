#include "runtime/interrupts.h"

#include <chrono>
#include <thread>

namespace fcl {
namespace {

// A poll may wait for Python's lock for one switch interval, 5 ms, which is a tenth of this.
constexpr Index kPollNanoseconds = 50'000'000;

bool (*host_poll)() = nullptr;

thread_local const char thread_identity{};

Index now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void set_interrupt_poll(bool (*poll)()) { host_poll = poll; }

Interrupts::Interrupts()
    : calling_thread_(&thread_identity), next_poll_(now() + kPollNanoseconds), pending_(false) {}

bool Interrupts::pending() {
  if (calling_thread_ == &thread_identity && host_poll && !pending_ && now() >= next_poll_) {
    __atomic_store_n(&pending_, host_poll(), __ATOMIC_RELAXED);
    next_poll_ = now() + kPollNanoseconds;
  }
  return __atomic_load_n(&pending_, __ATOMIC_RELAXED);
}

void Interrupts::poll_until_zero(const Index* remaining) {
  if (calling_thread_ != &thread_identity) return;
  while (__atomic_load_n(remaining, __ATOMIC_RELAXED) > 0 && !pending()) std::this_thread::yield();
}

void Interrupts::throw_if_pending() {
  if (pending()) throw Interrupted{};
}

}  // namespace fcl
