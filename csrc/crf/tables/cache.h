// The tables that one job has prepared.
#pragma once

#include "crf/tables/table.h"

namespace fcl::FCL_TARGET::crf {

// Gives tables whose rows can be read in whole vectors. Those that end too near the end of the
// transitions come from a copy.
template <class T>
class TableReader {
 public:
  explicit TableReader(const Call<T>& call)
      : transitions_(call.scores.transitions), size_(table_size(call.structure)) {
    const Index count = call.structure.table_count;
    const Index overrun = -call.structure.label_count & (kLanesOf<T> - 1);
    const Index copied = min(ceil_div(overrun, size_), count);
    first_copied_ = count - copied;
    copy_ = allocate<T>(call.workspace, copied * size_ + overrun);
    __builtin_memcpy(copy_, transitions_ + first_copied_ * size_, copied * size_ * sizeof(T));
    clear(copy_ + copied * size_, overrun);
  }

  FCL_INLINE const T* read(Index index) const {
    return index < first_copied_ ? transitions_ + index * size_
                                 : copy_ + (index - first_copied_) * size_;
  }

 private:
  const T* const transitions_;
  const Index size_;
  Index first_copied_;
  T* copy_;
};

// There is a slot for each table if the plan keeps them, and otherwise one for the latest.
template <class Layout, class Semiring>
class TableCache {
  using T = typename Layout::Scalar;
  using Slot = Table<Layout, Semiring>;

 public:
  TableCache(const Call<T>& call, Direction way, bool has_surprisals)
      : count(call.plan.keeps_tables ? call.structure.table_count : 1), reader_(call) {
    const T* caps = allocate_caps<T>(call.workspace, call.structure.label_count);
    slots_ = make_array<Slot>(call.workspace, count,
                              [&](Index) { return Slot(call, way, caps, has_surprisals); });
  }

  FCL_INLINE Index slot_of(Index index) const { return count > 1 ? index : 0; }
  FCL_INLINE Slot& in_slot(Index slot) const { return slots_[slot]; }

  FCL_INLINE Slot& get(const Layout& layout, Index index) const {
    Slot& table = slots_[slot_of(index)];
    if (table.index != index) table.prepare(layout, reader_.read(index), index);
    return table;
  }

  const Index count;

 private:
  const TableReader<T> reader_;
  Slot* slots_;
};

}  // namespace fcl::FCL_TARGET::crf
