// Changes many words of shared memory at once, with no lock between processes, so one that stops or dies at any
// instruction holds up no other.
//
// A transaction writes only to its process's redo log, and commits by a compare-and-swap of the head, which fails if
// another has committed since it began. Whoever finds a committed log applies it before doing anything else. Each word
// counts its changes, so a store by a process that comes back late finds another count, and does nothing.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>
#include <span>
#include <type_traits>

namespace softhca::os {

// 32 bits that only transactions change. It starts as 0.
class Word {
 public:
  // Outside a transaction. It may be from before the last commit, if that is still being applied.
  [[nodiscard]] uint32_t peek() const { return static_cast<uint32_t>(bits_.load()); }

 private:
  friend class Transaction;
  friend class Transactions;

  std::atomic<uint64_t> bits_;  // the count of changes, and then the value
};

template <class Plain>
struct Stored {
  static_assert(std::is_trivially_copyable_v<Plain>);
  std::array<Word, (sizeof(Plain) + 3) / 4> words;
};

struct LogEntry {
  std::atomic<uint64_t> before;
  std::atomic<uint64_t> change;  // which word, and then its new value
};

// In the shared memory. All zeroes is its first state.
template <size_t Writers, size_t Entries>
struct RedoLogs {
  alignas(64) std::atomic<uint64_t> head;
  alignas(64) std::array<std::array<LogEntry, Entries>, Writers> logs;
};

// One attempt. All that it reads is from one moment. Once that cannot be kept up, every word reads as 0, and the
// attempt's result is thrown away.
class Transaction {
 public:
  static constexpr size_t kMostWrites = 1024;

  [[nodiscard]] uint32_t get(const Word& word) {
    if (has_failed_) return 0;
    if (const LogEntry* entry = find(word)) return static_cast<uint32_t>(entry->change.load(std::memory_order_relaxed));
    return static_cast<uint32_t>(load(word));
  }

  void set(Word& word, uint32_t value) {
    if (has_failed_) return;
    const uint64_t change = place_of(word) << 32 | value;
    // Release, here and below: a process that is still applying this log's last use must then see the head move on.
    if (LogEntry* entry = find(word)) return entry->change.store(change, std::memory_order_release);
    const uint64_t before = load(word);
    if (has_failed_ || static_cast<uint32_t>(before) == value) return;
    if (log_ == nullptr || writes_ == log_->entries.size()) throw std::bad_alloc();
    if (writes_ == 0) log_->first_in_bucket.fill(0);
    log_->entries[writes_].before.store(before, std::memory_order_release);
    log_->entries[writes_].change.store(change, std::memory_order_release);
    uint16_t& first = log_->first_in_bucket[place_of(word) % kBuckets];
    log_->next_in_bucket[writes_] = first;
    first = ++writes_;
  }

  void add(Word& word, uint32_t amount) { set(word, get(word) + amount); }
  void subtract(Word& word, uint32_t amount) { set(word, get(word) - amount); }

  template <class Plain>
  [[nodiscard]] Plain get(const Stored<Plain>& stored) {
    std::array<uint32_t, sizeof stored / sizeof(Word)> values{};
    for (size_t i = 0; i < values.size(); ++i) values[i] = get(stored.words[i]);
    Plain plain{};
    std::memcpy(static_cast<void*>(&plain), values.data(), sizeof plain);
    return plain;
  }

  template <class Plain>
  void set(Stored<Plain>& stored, Plain plain) {
#if __has_builtin(__builtin_clear_padding)
    // Valgrind would report the comparison of those bytes.
    __builtin_clear_padding(&plain);
#endif
    std::array<uint32_t, sizeof stored / sizeof(Word)> values{};
    std::memcpy(values.data(), &plain, sizeof plain);
    for (size_t i = 0; i < values.size(); ++i) set(stored.words[i], values[i]);
  }

 private:
  friend class Transactions;
  static constexpr size_t kBuckets = 251;

  // A writer's log, and a private index of it, by entry plus 1.
  struct Log {
    std::span<LogEntry> entries;
    std::array<uint16_t, kBuckets> first_in_bucket;
    std::array<uint16_t, kMostWrites> next_in_bucket;
  };

  Transaction(const Word* base, const std::atomic<uint64_t>& head, uint64_t start, Log* log)
      : base_(base), head_(head), start_(start), log_(log) {}

  [[nodiscard]] uint64_t place_of(const Word& word) const {
    return (reinterpret_cast<uintptr_t>(&word) - reinterpret_cast<uintptr_t>(base_)) / sizeof(Word);
  }

  uint64_t load(const Word& word) {
    // Acquire: a value from a later commit must not be taken together with the head from before it.
    const uint64_t bits = word.bits_.load(std::memory_order_acquire);
    has_failed_ = head_.load(std::memory_order_relaxed) != start_;
    return has_failed_ ? 0 : bits;
  }

  [[nodiscard]] LogEntry* find(const Word& word) const {
    if (writes_ == 0) return nullptr;
    const uint64_t place = place_of(word);
    for (uint16_t link = log_->first_in_bucket[place % kBuckets]; link != 0; link = log_->next_in_bucket[link - 1]) {
      if (log_->entries[link - 1].change.load(std::memory_order_relaxed) >> 32 == place)
        return &log_->entries[link - 1];
    }
    return nullptr;
  }

  const Word* base_;
  const std::atomic<uint64_t>& head_;
  uint64_t start_;
  Log* log_;  // null if it only reads
  uint16_t writes_ = 0;
  bool has_failed_ = false;
};

// A process's access to the words in one mapping. A body may run many times, so it changes nothing but words. It must
// be short, or a stream of other commits could keep it from finishing.
class Transactions {
 public:
  template <size_t Writers, size_t Entries>
  Transactions(std::span<std::byte> memory, RedoLogs<Writers, Entries>& shared)
      : words_(reinterpret_cast<Word*>(memory.data()), memory.size() / sizeof(Word)),
        head_(shared.head),
        logs_(shared.logs.front().data()),
        writers_(Writers),
        entries_(Entries) {
    static_assert(Writers <= kFieldMask && Entries <= Transaction::kMostWrites);
  }

  // Allows `update`. No other process that can still run may have that number.
  void write_as(uint32_t writer) {
    writer_ = writer % writers_;
    own_log_.entries = log_of(writer_);
  }

  // Both return what `body` does. If it throws, nothing has changed.
  template <class Body>
  auto read(Body body) const {
    return run(nullptr, body);
  }
  template <class Body>
  auto update(Body body) const {
    const std::lock_guard lock(mutex_);
    return run(&own_log_, body);
  }

 private:
  // The head: a count of commits, the last one's writer, and how many entries it has, or 0 once they are applied.
  static constexpr unsigned kFieldBits = 12;
  static constexpr uint64_t kFieldMask = (1 << kFieldBits) - 1;

  [[nodiscard]] std::span<LogEntry> log_of(size_t writer) const { return {logs_ + writer * entries_, entries_}; }

  template <class Body>
  auto run(Transaction::Log* log, Body& body) const {
    for (;;) {
      Transaction attempt(words_.data(), head_, applied_head(), log);
      try {
        if constexpr (std::is_void_v<std::invoke_result_t<Body&, Transaction&>>) {
          body(attempt);
          if (commit(attempt)) return;
        } else {
          auto result = body(attempt);
          if (commit(attempt)) return result;
        }
      } catch (const std::exception&) {
        if (!attempt.has_failed_) throw;
      }
    }
  }

  [[nodiscard]] uint64_t applied_head() const {
    uint64_t head = head_.load();
    for (; (head & kFieldMask) != 0; head = head_.load()) apply(head);
    return head;
  }

  [[nodiscard]] bool commit(const Transaction& attempt) const {
    if (attempt.has_failed_ || attempt.writes_ == 0) return !attempt.has_failed_;
    uint64_t start = attempt.start_;
    const uint64_t commits = (start >> 2 * kFieldBits) + 1;
    const uint64_t head = (commits << kFieldBits | writer_) << kFieldBits | attempt.writes_;
    if (!head_.compare_exchange_strong(start, head)) return false;
    apply(head);
    return true;
  }

  void apply(uint64_t head) const {
    const std::span log = log_of((head >> kFieldBits & kFieldMask) % writers_);
    for (const LogEntry& entry : log.first(std::min<size_t>(head & kFieldMask, entries_))) {
      uint64_t before = entry.before.load(std::memory_order_acquire);
      const uint64_t change = entry.change.load(std::memory_order_acquire);
      // After the loads: if another has finished this log, its writer may be filling it anew.
      if (head_.load(std::memory_order_relaxed) != head) return;
      const uint64_t after = ((before >> 32) + 1) << 32 | static_cast<uint32_t>(change);
      if (change >> 32 < words_.size()) words_[change >> 32].bits_.compare_exchange_strong(before, after);
    }
    head_.compare_exchange_strong(head, head & ~kFieldMask);
  }

  std::span<Word> words_;
  std::atomic<uint64_t>& head_;
  LogEntry* logs_;
  size_t writers_;
  size_t entries_;
  uint32_t writer_ = 0;
  mutable Transaction::Log own_log_{};
  mutable std::mutex mutex_;  // this process's threads share one log
};

}  // namespace softhca::os
