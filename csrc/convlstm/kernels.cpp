#include "common/exponential.h"
#include "common/parallel.h"
