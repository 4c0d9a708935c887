// Restates a problem in the terms that the kernels know.
#pragma once

#include "crf/problem.h"
#include "runtime/workspace.h"

namespace fcl::tree_crf {

// Gives a chain its parents, and notices parents that form a chain. Turns constraints into scores
// of -inf. Makes every edge type safe to read. Returns false if a count of labels, or an edge type
// that is in use, is out of range.
template <class T>
bool simplify(Problem<T>& problem, Workspace& workspace);

// Sets the gradient of each forbidden score to zero, even where a NaN has spread to it.
template <class T>
void clear_forbidden(const Problem<T>& problem, Scores<T> gradients);

}  // namespace fcl::tree_crf
