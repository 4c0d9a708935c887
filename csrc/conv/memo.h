// Planning takes longer than a small call's arithmetic, so each thread remembers its last answers.
#pragma once

#include <atomic>
#include <cstring>
#include <deque>
#include <utility>

namespace fcl::conv {

// Counts the changes to overrides and cost constants, which outdate every answer.
inline std::atomic<int> planner_version{0};

// Gives compute(). The key must have no padding between its fields.
template <class Key, class Compute>
auto memoised(const Key& key, const Compute& compute) {
  struct Entry {
    Key key;
    int version;
    decltype(compute()) value;
  };
  constexpr std::size_t kEntries = 64;        // The distinct layers of a large model.
  thread_local std::deque<Entry> remembered;  // The newest first.
  std::deque<Entry>& entries = remembered;
  const int version = planner_version;
  for (const Entry& entry : entries) {
    if (entry.version == version && !std::memcmp(&entry.key, &key, sizeof key)) return entry.value;
  }
  entries.push_front({key, version, compute()});
  if (entries.size() > kEntries) entries.pop_back();
  return entries.front().value;
}

}  // namespace fcl::conv
