// The kernels' thread pool. XLA's own parks its threads between tasks, and a decode step has hundreds.
#pragma once

#include "call.h"

namespace jpt {

// Threads that work on a loop, the caller included.
int ThreadCount();

void RunRanges(Size count, Size grain, void (*run)(const void* body, Size begin, Size end), const void* body);

// Calls body(begin, end) on disjoint ranges that cover [0, count), each a multiple of `grain` long but the last.
// Which thread gets which range varies, so a result must not depend on the ranges. Any number of threads may
// call this at once. If the body throws, so does this.
template <class Body>
void ParallelFor(Size count, Size grain, const Body& body) {
  RunRanges(
      count, grain, [](const void* f, Size begin, Size end) { (*static_cast<const Body*>(f))(begin, end); }, &body);
}

// Treats denormals as zero within a scope. XLA's threads do; a result must not depend on whose thread ran it.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t saved_ = 0;
};

}  // namespace jpt

JPT_EXPORT void jpt_set_threads(int count);
