// The array that a query leaves for its backward pass: its planes at the front, and at the back a
// total for each sample and notes on how the planes were filled.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

#include "crf/kernels.h"

namespace fcl::tree_crf {

// So that a note of the count is exact in a float.
constexpr Index kMostThreads = 4096;

// Which kernels have filled the planes.
enum class Method { kAsPlanned, kBinary, kBinaryLoss };

// The order of the planes depends on the plan, and so on these.
struct Notes {
  Method method;
  Index threads, lanes;
  bool met_huge_score;
};

template <class T>
struct Saved {
  T* data;  // Null if nothing is to be kept.
  Index size;

  T* totals(Index batch) const { return data + size - kSavedNotes - batch; }

  template <class Value>
  void check_size(const Call<Value>& call) const {
    if (!data || size >= saved_size(call)) return;
    throw std::invalid_argument("saved: expected at least " + std::to_string(saved_size(call)) +
                                " values, got " + std::to_string(size));
  }

  // Only a total's kind matters later, and a finite one might not be finite as a float.
  void write(const double* found, Index batch, Notes notes) const {
    if (!data) return;
    T* values = std::transform(found, found + batch, totals(batch), [](double total) {
      return T(__builtin_isfinite(total) ? 0 : total);
    });
    for (const Index note :
         {Index(notes.method), notes.threads, notes.lanes, Index(notes.met_huge_score)})
      *values++ = T(note);
  }

  // There are none if the array holds something else.
  std::optional<Notes> read_notes() const {
    if (size < kSavedNotes) return {};
    const T* values = totals(0);
    const auto is_small = [](T note) { return note >= 0 && note <= kMostThreads; };
    if (!std::all_of(values, values + kSavedNotes, is_small)) return {};
    return Notes{Method(int(values[0])), Index(values[1]), Index(values[2]), values[3] != 0};
  }
};

}  // namespace fcl::tree_crf
