// What this machine can do at best, on the given number of threads. Prints JSON.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace {

#if defined(__AVX512BW__)
using Vector = __m512i;
constexpr int products_per_step = 32;
#define REGISTER "+v"
#if defined(__AVX512VNNI__)
Vector multiply_add(Vector sum, Vector a) {
    asm("vpdpwssd %1, %1, %0" : REGISTER(sum) : "v"(a));
    return sum;
}
#else
Vector multiply_add(Vector sum, Vector a) { return _mm512_add_epi32(sum, _mm512_madd_epi16(a, a)); }
#endif
#elif defined(__x86_64__)
using Vector = __m256i;
constexpr int products_per_step = 16;
#define REGISTER "+x"
Vector multiply_add(Vector sum, Vector a) { return _mm256_add_epi32(sum, _mm256_madd_epi16(a, a)); }
#else
using Vector = int32x4_t;
constexpr int products_per_step = 4;
#define REGISTER "+w"
Vector multiply_add(Vector sum, Vector a) {
    return vmlal_high_s16(sum, vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(a));
}
#endif

constexpr long rounds = 40'000'000, sums = 12, words = 32'000'000;  // 256 MB outruns any cache

// 16-bit products summed in 32 bits, as int8 weights are multiplied, with no memory to wait for.
void multiply() {
    Vector totals[sums] = {}, factor = {};
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
        for (Vector& total : totals) {
            asm volatile("" : REGISTER(factor));  // or one product would serve for all
            total = multiply_add(total, factor);
            asm volatile("" : REGISTER(total));
        }
    }
}

// A word from each cache line, of several distant places at once, keeps the most loads in flight.
void read(const std::vector<std::uint64_t>& memory) {
    constexpr long places = 4, span = words / places;
    std::uint64_t total = 0;
    for (long i = 0; i < span; i += 8) {
        for (long place = 0; place < places; ++place) total += memory[place * span + i];
    }
    asm volatile("" : "+r"(total));
}

// The best of five tries, in tasks a second over all threads.
template <class Task>
double rate(int threads, Task task) {
    double best = 0;
    for (int attempt = 0; attempt < 5; ++attempt) {
        auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> running;
        for (int thread = 0; thread < threads; ++thread) running.emplace_back(task, thread);
        for (auto& thread : running) thread.join();
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        best = std::max(best, threads / taken.count());
    }
    return best;
}

}  // namespace

int main(int, char** arguments) {
    int threads = std::atoi(arguments[1]);
    std::vector<std::vector<std::uint64_t>> memory(threads, std::vector<std::uint64_t>(words, 1));
    double bytes = 8.0 * words * rate(threads, [&](int thread) { read(memory[thread]); });
    double products = 1.0 * rounds * sums * products_per_step * rate(threads, [](int) { multiply(); });
    std::printf("{\"bytes_per_s\": %g, \"products_per_s\": %g}\n", bytes, products);
}
