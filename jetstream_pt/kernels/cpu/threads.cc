#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jpt {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gaps between a step's kernels, so that a worker is woken at most once a step.
constexpr auto kSpin = std::chrono::microseconds(300);
// Loops that can be shared at once. A caller that finds no room runs its loop alone.
constexpr int kMaxJobs = 8;

void Pause() {
  for (int i = 0; i < 2; ++i) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// A loop is finished when its tasks are, whoever ran them: a worker that the system has set aside delays nobody
// unless it holds a task. The plain fields may be read only while holding one.
struct alignas(64) Job {
  std::atomic<Size> unclaimed{0}, unfinished{0};
  void (*run)(const void*, Size, Size) = nullptr;
  const void* body = nullptr;
  Size count = 0, grain = 0;
  std::exception_ptr error;
  std::atomic<bool> taken{false}, failed{false};
};

class Pool {
 public:
  int threads() const { return threads_.load(std::memory_order_relaxed); }

  void Resize(int threads) {
    const std::lock_guard lock(mutex_);
    try {
      for (; started_ < threads; ++started_) std::thread(&Pool::Work, this, started_).detach();
    } catch (const std::system_error&) {  // At the system's limit; fewer threads give the same results.
    }
    threads_ = std::clamp(threads, 1, started_);
    resized_.notify_all();
  }

  Job* Take() {
    for (Job& job : jobs_) {
      if (!job.taken.exchange(true, std::memory_order_acquire)) return &job;
    }
    return nullptr;
  }

  void Run(Job& job, Size tasks) {
    job.unfinished.store(tasks, std::memory_order_relaxed);
    job.unclaimed.store(tasks);
    if (sleepers_.load()) {
      {
        const std::lock_guard lock(mutex_);
      }
      posted_.notify_all();
    }
    Help(job);
    for (const auto start = Clock::now(); job.unfinished.load(std::memory_order_acquire);) {
      // A long wait suggests that the worker has lost its core, so offer this one.
      Clock::now() - start < kSpin ? Pause() : std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    std::exception_ptr error;
    if (job.failed.load(std::memory_order_relaxed)) {
      std::swap(error, job.error);
      job.failed = false;
    }
    job.taken.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
  }

 private:
  // Claims shrink as the loop nears its end: long runs suit the prefetcher, and short ones even out the finish.
  void Help(Job& job) {
    for (Size left = job.unclaimed.load(std::memory_order_relaxed); left > 0;) {
      const Size tasks = CeilDiv(left, 2 * threads());
      if (!job.unclaimed.compare_exchange_weak(left, left - tasks, std::memory_order_acquire)) continue;
      const Size begin = RoundUp(job.count, job.grain) - left * job.grain;
      try {
        job.run(job.body, begin, std::min(job.count, begin + tasks * job.grain));
      } catch (...) {
        if (!job.failed.exchange(true)) job.error = std::current_exception();
      }
      job.unfinished.fetch_sub(tasks, std::memory_order_release);
      left = job.unclaimed.load(std::memory_order_relaxed);
    }
  }

  Job* Posted() {
    for (Job& job : jobs_) {
      if (job.unclaimed.load() > 0) return &job;
    }
    return nullptr;
  }

  Job* Spin() {
    const auto start = Clock::now();
    do {
      for (int i = 0; i < 128; ++i, Pause()) {
        if (Job* job = Posted()) return job;
      }
      std::this_thread::yield();  // Free on an idle core, and fair on a crowded one.
    } while (Clock::now() - start < kSpin);
    return nullptr;
  }

  void Work(int index) {
    const FlushDenormals flush;
    for (;;) {
      if (Job* job = index < threads() ? Spin() : nullptr) {
        Help(*job);
        continue;
      }
      std::unique_lock lock(mutex_);
      resized_.wait(lock, [&] { return index < threads(); });
      ++sleepers_;
      if (!Posted()) posted_.wait(lock);
      --sleepers_;
    }
  }

  Job jobs_[kMaxJobs];
  std::atomic<int> threads_{1}, sleepers_{0};
  int started_ = 1;
  std::mutex mutex_;
  std::condition_variable posted_, resized_;
};

// Never destroyed: its threads outlive static destructors.
Pool& ThePool() {
  static Pool* const pool = new Pool;
  return *pool;
}

}  // namespace

int ThreadCount() { return ThePool().threads(); }

void RunRanges(Size count, Size grain, void (*run)(const void*, Size, Size), const void* body) {
  if (count <= 0) return;
  grain = std::max<Size>(grain, 1);
  Job* job = count > grain && ThreadCount() > 1 ? ThePool().Take() : nullptr;
  if (!job) return run(body, 0, count);
  job->run = run, job->body = body, job->count = count, job->grain = grain;
  ThePool().Run(*job, CeilDiv(count, grain));
}

#if defined(__x86_64__)
FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
FlushDenormals::FlushDenormals() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
}
FlushDenormals::~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
#endif

}  // namespace jpt

void jpt_set_threads(int count) { jpt::ThePool().Resize(count); }
