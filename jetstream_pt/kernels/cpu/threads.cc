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
// A loop starts as one run of tasks for each thread. Past this many, threads start on the same runs.
constexpr int kMaxShares = 32;

void Pause() {
  for (int i = 0; i < 2; ++i) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// Aligned as one word, or clang would call a library for its atomic operations.
struct alignas(8) Tasks {
  uint32_t begin, end;
};
static_assert(std::atomic<Tasks>::is_always_lock_free);

// Its owner works from the front, where what it has prefetched lies. Threads that have run out take from the back.
struct alignas(64) Share {
  std::atomic<Tasks> left{Tasks{}};

  // Takes half of what is left: long claims cost less, and short ones even out the finish.
  Tasks Claim(bool own) {
    Tasks all = left.load(std::memory_order_relaxed);
    while (all.begin < all.end) {
      const uint32_t count = CeilDiv(all.end - all.begin, 2), cut = own ? all.begin + count : all.end - count;
      const Tasks front{all.begin, cut}, back{cut, all.end};
      if (left.compare_exchange_weak(all, own ? back : front, std::memory_order_acquire)) return own ? front : back;
    }
    return all;
  }
};

// A loop is finished when its tasks are, whoever ran them: a worker that the system has set aside delays nobody
// unless it holds a task. The plain fields may be read only while holding one.
struct alignas(64) Job {
  std::atomic<Size> unclaimed{0}, unfinished{0};
  void (*run)(const void*, Size, Size) = nullptr;
  const void* body = nullptr;
  Size count = 0, grain = 0;
  std::exception_ptr error;
  std::atomic<bool> taken{false}, failed{false};
  Share shares[kMaxShares];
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
    const int shares = Shares();
    for (int i = 0; i < shares; ++i) {
      const Tasks share{uint32_t(CeilDiv(tasks * i, shares)), uint32_t(CeilDiv(tasks * (i + 1), shares))};
      job.shares[i].left.store(share, std::memory_order_release);
    }
    job.unclaimed += tasks;  // A worker that is late from the last loop may have claimed some already.
    if (sleepers_.load()) {
      {
        const std::lock_guard lock(mutex_);
      }
      posted_.notify_all();
    }
    Help(job, 0, shares);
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
  int Shares() const { return std::min(threads(), kMaxShares); }

  static void Help(Job& job, int index, int shares) {
    for (int i = 0; i < shares && job.unclaimed.load(std::memory_order_relaxed) > 0;) {
      const auto [begin, end] = job.shares[(index + i) % shares].Claim(i == 0);
      if (begin == end) {
        ++i;
        continue;
      }
      job.unclaimed.fetch_sub(end - begin, std::memory_order_relaxed);
      try {
        job.run(job.body, begin * job.grain, std::min(job.count, end * job.grain));
      } catch (...) {
        if (!job.failed.exchange(true)) job.error = std::current_exception();
      }
      job.unfinished.fetch_sub(end - begin, std::memory_order_release);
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
        Help(*job, index, Shares());
        // A thread may have lost its core between claiming the last tasks and saying so.
        if (job->unclaimed.load(std::memory_order_relaxed) > 0) std::this_thread::yield();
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
  const Size tasks = InRange("the number of a loop's tasks", CeilDiv(count, grain), 1, UINT32_MAX);
  Job* job = tasks > 1 && ThreadCount() > 1 ? ThePool().Take() : nullptr;
  if (!job) return run(body, 0, count);
  job->run = run, job->body = body, job->count = count, job->grain = grain;
  ThePool().Run(*job, tasks);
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
