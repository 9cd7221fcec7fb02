// Locks that a child process can still use, whatever the other threads were doing when it was forked.
//
// Only the forking thread lives on in a child, so a lock held by another would stay locked, over half-changed data.
// Here fork() waits until no other thread holds one. So while holding one, never wait for a thread that has yet to
// take one, and never call back into the user's code.
#pragma once

#include <atomic>
#include <mutex>

namespace gemmsmith {

// Makes fork() on other threads wait until the end of the scope. Scopes may nest, and do not exclude each other.
class DelayFork {
public:
    DelayFork() { begin(); }
    ~DelayFork() { end(); }
    DelayFork(const DelayFork&) = delete;
    DelayFork& operator=(const DelayFork&) = delete;

    static void begin();
    static void end();
};

// For std::lock_guard and std::unique_lock.
class ForkSafeMutex {
public:
    void lock() {
        DelayFork::begin();
        mutex_.lock();
    }
    void unlock() {
        mutex_.unlock();
        DelayFork::end();
    }

private:
    std::mutex mutex_;
};

// A value that is made on first use and never destroyed, so threads may use it while the process exits.
// It takes the place of a function's static variable, whose hidden lock is not fork-safe.
template <typename T>
class Lazy {
public:
    // One thread runs `make` while the others wait. If it throws, the next call tries again.
    template <typename Make>
    T& get(const Make& make) {
        if (T* value = value_.load(std::memory_order_acquire)) [[likely]] {
            return *value;
        }
        const std::lock_guard lock(mutex_);
        if (value_.load() == nullptr) {
            value_.store(new T(make()));
        }
        return *value_.load();
    }

private:
    std::atomic<T*> value_ = nullptr;
    ForkSafeMutex mutex_;
};

}  // namespace gemmsmith
