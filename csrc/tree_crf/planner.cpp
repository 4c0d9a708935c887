#include "tree_crf/planner.h"

#include <algorithm>

namespace fcl::tree_crf {
namespace {

// Enough samples to pay for a table's exponentials, and few enough for a step to stay in cache.
constexpr Index kBlockSamples = 64;
// A thread must have about 15 microseconds of work to earn its start.
constexpr double kCyclesPerJob = 50'000;

Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace

Planner::Planner(const Structure& structure, Index lanes, bool is_float, Index threads)
    : structure_(structure) {
  const Index batch = structure.batch, nodes = structure.nodes, labels = structure.label_count;
  const auto out_of_range = [&](Index count) { return count < 1 || count > labels; };
  if (structure.num_labels &&
      std::any_of(structure.num_labels, structure.num_labels + nodes, out_of_range)) {
    return;
  }

  // The lanes go to whichever axis needs less padding. saved_size in cpu.py relies on this.
  const bool in_lanes = is_float && !structure.own_trees &&
                        labels <= kMostLabelsForSamplesInLanes[int(structure.tables)] &&
                        divide_up(batch, lanes) * labels <= batch * divide_up(labels, lanes);
  const Index rows = in_lanes ? divide_up(batch, lanes) : batch;
  const Index width = in_lanes ? labels : divide_up(labels, lanes);
  const double cycles = double(rows) * double(nodes) * double(width * (labels + 60)) / 2;
  threads = Index(std::clamp(cycles / kCyclesPerJob, 1.0, double(std::max<Index>(threads, 1))));

  // Jobs that share a table each prepare it and sum its gradient, which their rows must outweigh.
  Index jobs = std::min(threads, rows);
  if (structure.tables != Tables::kPerSample) {
    const Index edges_per_table = structure.tables == Tables::kShared ? batch * nodes : batch;
    jobs = std::clamp<Index>(edges_per_table / (2 * labels), 1, jobs);
  }
  Index block_rows = divide_up(rows, jobs);
  if (in_lanes || structure.tables != Tables::kPerEdge) {
    const Index most = in_lanes ? kBlockSamples / lanes : kBlockSamples;
    block_rows = divide_up(block_rows, divide_up(block_rows, most));
  }
  plan_ = {in_lanes, false, rows, width * lanes, block_rows, 0, 0, nullptr, {}};

  steps_.reserve(structure.own_trees ? batch * nodes : nodes);  // Blocks point into it.
  if (!structure.own_trees && !add_steps(0, 1)) return;
  if (!structure.own_trees && !in_lanes && jobs < threads && split_by_subtree(threads)) {
    plan_.by_subtree = true;
    plan_.block_rows = rows;
    jobs = threads;
  } else {
    for (Index first = 0; first < rows; first += block_rows) {
      const Index count = std::min(block_rows, rows - first);
      const Index begin = structure.own_trees ? steps_.size() : 0;
      if (structure.own_trees && !add_steps(first, count)) return;
      blocks_.push_back(
          {first, first + count, steps_.data() + begin, steps_.data() + steps_.size()});
    }
  }
  plan_.blocks = blocks_.data();
  plan_.block_count = blocks_.size();
  plan_.jobs = std::min(jobs, plan_.block_count);
  valid_ = true;
}

// Kahn's algorithm on the samples' trees as one forest, so that a wave spans them all. A shared
// tree keeps its absent nodes, since they differ from row to row.
bool Planner::add_steps(Index first_sample, Index samples) {
  const Index nodes = structure_.nodes, total = samples * nodes;
  const Index* parents = structure_.parents + first_sample * nodes;
  const std::uint8_t* mask =
      structure_.own_trees && structure_.mask ? structure_.mask + first_sample * nodes : nullptr;

  struct Entry {
    Index parent;   // In this array. Roots point to a spare entry at the end.
    Index waiting;  // Children yet to be listed.
    Index sample;
  };
  std::vector<Entry> entries(total + 1);
  entries[total].waiting = 1;
  Index present = 0;
  for (Index sample = 0, at = 0; sample < samples; ++sample) {
    for (const Index first = at; at < first + nodes; ++at) {
      if (mask && !mask[at]) {
        entries[at].waiting = 1;
        continue;
      }
      const Index parent = parents[at];
      if (parent < -1 || parent >= nodes) return false;
      entries[at].parent = parent < 0 || (mask && !mask[first + parent]) ? total : first + parent;
      entries[at].sample = sample;
      ++entries[entries[at].parent].waiting;
      ++present;
    }
  }

  std::vector<Index> queue(total + 1);
  Index listed = 0;
  for (Index at = 0; at < total; ++at) {
    queue[listed] = at;
    listed += entries[at].waiting == 0;
  }
  const Index begin = steps_.size();
  for (Index head = 0; head < listed; ++head) {
    const Entry& entry = entries[queue[head]];
    const Index first = entry.sample * nodes;
    Step& step = steps_.emplace_back();
    step.sample = first_sample + entry.sample;
    step.node = queue[head] - first;
    step.parent = entry.parent == total ? -1 : entry.parent - first;
    queue[listed] = entry.parent;
    listed += --entries[entry.parent].waiting == 0;
  }
  mark_steps(steps_.data() + begin, steps_.data() + steps_.size(), first_sample, samples);
  return listed == present;
}

void Planner::mark_steps(Step* begin, Step* end, Index first_sample, Index samples) {
  const Index nodes = structure_.nodes;
  // The last wave that sent to each node, or 0. The entry ahead of a sample's takes the roots'.
  std::vector<Index> heard(samples * (nodes + 1));
  Index wave = 1;
  for (Step* step = begin; step != end; ++step) {
    Index* of_node = heard.data() + (step->sample - first_sample) * (nodes + 1) + 1;
    step->leaf = of_node[step->node] == 0;
    step->first_child = step->parent >= 0 && of_node[step->parent] == 0;
    step->starts_wave = of_node[step->node] == wave;
    wave += step->starts_wave;
    of_node[step->parent] = wave;
  }
}

// Deals the small subtrees out to the jobs. The edges above them stay in the trunk, so that no two
// jobs write to one node. Changes nothing and returns false if the trunk would be most of the tree.
bool Planner::split_by_subtree(Index jobs) {
  const Index nodes = structure_.nodes, trunk = jobs;
  std::vector<Index> sizes(nodes, 1), owners(nodes), loads(jobs + 1);
  for (const Step& step : steps_) {
    if (step.parent >= 0) sizes[step.parent] += sizes[step.node];
  }
  const auto is_small = [&](Index node) { return node >= 0 && sizes[node] * 4 * jobs <= nodes; };
  const auto block_of = [&](const Step& step) {
    return is_small(step.parent) ? owners[step.parent] : trunk;
  };
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    if (is_small(step->parent)) {
      owners[step->node] = owners[step->parent];
      continue;
    }
    ++loads[trunk];
    if (is_small(step->node)) {
      owners[step->node] = std::min_element(loads.begin(), loads.end() - 1) - loads.begin();
      loads[owners[step->node]] += sizes[step->node] - 1;
    }
  }
  if (2 * loads[trunk] > nodes) return false;

  std::stable_sort(steps_.begin(), steps_.end(),
                   [&](const Step& a, const Step& b) { return block_of(a) < block_of(b); });
  const Step* begin = steps_.data();
  mark_steps(steps_.data(), steps_.data() + nodes, 0, 1);
  for (const Index load : loads) {
    blocks_.push_back({0, plan_.rows, begin, begin + load});
    begin += load;
  }
  plan_.trunk = blocks_.back();
  blocks_.pop_back();
  return true;
}

}  // namespace fcl::tree_crf
