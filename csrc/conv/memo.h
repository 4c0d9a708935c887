// Planning takes longer than a small call's arithmetic, so each thread remembers its last answers.
#pragma once

#include <atomic>
#include <cstring>
#include <optional>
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
  constexpr int kEntries = 48;  // The distinct layers of a large model.
  thread_local std::optional<Entry> entries[kEntries];
  thread_local int oldest = 0;
  for (const auto& entry : entries) {
    if (entry && entry->version == planner_version && !std::memcmp(&entry->key, &key, sizeof key)) {
      return entry->value;
    }
  }
  const auto value = compute();
  entries[std::exchange(oldest, (oldest + 1) % kEntries)] = Entry{key, planner_version, value};
  return value;
}

}  // namespace fcl::conv
