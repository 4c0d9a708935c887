// The instruction sets ("targets") that the kernels are compiled for, and the choice among them.
#pragma once

namespace fcl {

// Targets are numbered in the order of FCL_FOR_EACH_TARGET, which the build defines in
// target_list.h: from the least to the most preferred.
int target_count();
const char* target_name(int target);
bool target_runs_here(int target);
int active_target();
void set_active_target(int target);

// Whether the CPU has Intel's AMX for bfloat16.
bool has_bfloat16_matrix_unit();

}  // namespace fcl
