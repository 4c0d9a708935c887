// Lets Ctrl-C end a long call.
#pragma once

#include "runtime/view.h"

namespace fcl {

// The host has already recorded the error that the caller will see.
struct Interrupted {};

// Tells us how to ask the host. The function returns true if the call should end.
void set_interrupt_poll(bool (*poll)());

// Make one on the calling thread, for the length of a call.
class Interrupts {
 public:
  Interrupts();

  // Any thread may call this, as often as every microsecond. Only the calling thread asks the host,
  // and only a few dozen times a second.
  bool pending();

  // On the calling thread, keeps asking the host until `*remaining` is zero, so that the threads
  // which are still at work can be interrupted too. On any other it returns at once.
  void poll_until_zero(const Index* remaining);

  // Throws Interrupted.
  void throw_if_pending();

 private:
  const void* calling_thread_;
  Index next_poll_;  // In nanoseconds.
  bool pending_;
};

}  // namespace fcl
