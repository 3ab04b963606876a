/* The copy loop for each instruction set, and the choice among them. */
#include "device/host/copy_loop.h"

#include "sys/rseq.h"

static bool always(void)
{
    return true;
}

static inline void copy_line_plain(char *to, const char *from, struct thread_guard guard)
{
    (void)guard;
    memcpy(to, from, CACHE_LINE);
}

static void copy_plain(enum copy_kind kind, char *frame, const struct span *spans, size_t count)
{
    copy_with(copy_line_plain, NULL, kind, frame, spans, count);
}

static void blocks_plain(const struct block_list *blocks, bool bypass_cache,
                         const struct thread_guard *guard)
{
    (void)guard;
    (void)bypass_cache;
    copy_blocks_with((struct stores){copy_line_plain, NULL, copy_short_plain}, blocks, false,
                     (struct thread_guard){0});
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f")))

static void end_streaming(enum copy_kind kind)
{
    if (kind == GATHER_STREAMING || kind == SCATTER_STREAMING)
        _mm_sfence();
}

static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2");
}

AVX2 static inline void copy_line_avx2(char *to, const char *from, struct thread_guard guard)
{
    (void)guard;
    __m256i low = _mm256_loadu_si256((const void *)from);
    __m256i high = _mm256_loadu_si256((const void *)(from + 32));
    _mm256_storeu_si256((void *)to, low);
    _mm256_storeu_si256((void *)(to + 32), high);
}

AVX2 static inline void stream_line_avx2(char *to, const char *from, struct thread_guard guard)
{
    (void)guard;
    __m256i low = _mm256_loadu_si256((const void *)from);
    __m256i high = _mm256_loadu_si256((const void *)(from + 32));
    _mm256_stream_si256((void *)to, low);
    _mm256_stream_si256((void *)(to + 32), high);
}

AVX2 static void copy_avx2(enum copy_kind kind, char *frame, const struct span *spans, size_t count)
{
    copy_with(copy_line_avx2, stream_line_avx2, kind, frame, spans, count);
    end_streaming(kind);
}

AVX2 static inline void guard_line_avx2(char *to, const char *from, struct thread_guard guard)
{
    for (size_t at = 0; at < CACHE_LINE; at += sizeof(__m256i))
        GUARDED_STORE(guard, "vmovdqu", to + at, "x",
                      _mm256_loadu_si256((const void *)(from + at)));
}

AVX2 static inline void guard_stream_avx2(char *to, const char *from, struct thread_guard guard)
{
    for (size_t at = 0; at < CACHE_LINE; at += sizeof(__m256i))
        GUARDED_STORE(guard, "vmovntdq", to + at, "x",
                      _mm256_loadu_si256((const void *)(from + at)));
}

AVX2 static void blocks_avx2(const struct block_list *blocks, bool bypass_cache,
                             const struct thread_guard *guard)
{
    if (guard)
        copy_blocks_with((struct stores){guard_line_avx2, guard_stream_avx2, copy_short_guarded},
                         blocks, bypass_cache, *guard);
    else
        copy_blocks_with((struct stores){copy_line_avx2, stream_line_avx2, copy_short_plain},
                         blocks, bypass_cache, (struct thread_guard){0});
    if (bypass_cache)
        _mm_sfence();
}

/* Processors without VBMI2, such as Skylake, lower their clock for 512-bit moves. */
static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vbmi2");
}

AVX512 static inline void copy_line_avx512(char *to, const char *from, struct thread_guard guard)
{
    (void)guard;
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
}

AVX512 static inline void stream_line_avx512(char *to, const char *from, struct thread_guard guard)
{
    (void)guard;
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
}

AVX512 static void copy_avx512(enum copy_kind kind, char *frame, const struct span *spans,
                               size_t count)
{
    copy_with(copy_line_avx512, stream_line_avx512, kind, frame, spans, count);
    end_streaming(kind);
}

AVX512 static inline void guard_line_avx512(char *to, const char *from, struct thread_guard guard)
{
    GUARDED_STORE(guard, "vmovdqu64", to, "v", _mm512_loadu_si512(from));
}

AVX512 static inline void guard_stream_avx512(char *to, const char *from, struct thread_guard guard)
{
    GUARDED_STORE(guard, "vmovntdq", to, "v", _mm512_loadu_si512(from));
}

AVX512 static void blocks_avx512(const struct block_list *blocks, bool bypass_cache,
                                 const struct thread_guard *guard)
{
    if (guard)
        copy_blocks_with(
            (struct stores){guard_line_avx512, guard_stream_avx512, copy_short_guarded}, blocks,
            bypass_cache, *guard);
    else
        copy_blocks_with((struct stores){copy_line_avx512, stream_line_avx512, copy_short_plain},
                         blocks, bypass_cache, (struct thread_guard){0});
    if (bypass_cache)
        _mm_sfence();
}

static bool is_zen5_or_later(void)
{
    const unsigned zen5_extended_family = 0x1a - 0xf;
    unsigned signature = 0;
    unsigned unused;
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    return has_avx512() && __builtin_cpu_is("amd") &&
           (signature >> 20 & 0xff) >= zen5_extended_family;
}

static bool suits_string_copy(const struct span *spans, size_t count)
{
    return count && typical_length(spans, count) >= INTERLEAVE * PIECE_BYTES;
}

/* Zen 5's string copy writes whole lines without first taking them from the frame's last reader. */
AVX512 static void copy_zen5(enum copy_kind kind, char *frame, const struct span *spans,
                             size_t count)
{
    if (kind != GATHER_CACHED || !suits_string_copy(spans, count)) {
        copy_avx512(kind, frame, spans, count);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        struct span span = spans[i];
        if (i + 1 < count)
            touch_pages(&(struct span_cursor){spans + i + 1, spans + i + 2, 0}, TOUCH_BURST_PAGES);
        /* NOLINTNEXTLINE(portability-no-assembler) */
        __asm__ volatile("rep movsb"
                         : "+D"(frame), "+S"(span.data), "+c"(span.length)
                         :
                         : "memory");
    }
}

#elif defined(__aarch64__)
#include <arm_neon.h>

static inline void copy_line_neon(char *to, const char *from, struct thread_guard guard)
{
    (void)guard;
    vst1q_u8_x4((uint8_t *)to, vld1q_u8_x4((const uint8_t *)from));
}

/* Barriers order STNP like any store, so no fence of its own is needed. */
static inline void stream_line_neon(char *to, const char *from, struct thread_guard guard)
{
    (void)guard;
    uint8x16x4_t line = vld1q_u8_x4((const uint8_t *)from);
    __asm__("stnp %q2, %q3, [%1]\n\tstnp %q4, %q5, [%1, #32]"
            : "=m"(*(char (*)[CACHE_LINE])to)
            : "r"(to), "w"(line.val[0]), "w"(line.val[1]), "w"(line.val[2]), "w"(line.val[3]));
}

static void copy_neon(enum copy_kind kind, char *frame, const struct span *spans, size_t count)
{
    copy_with(copy_line_neon, stream_line_neon, kind, frame, spans, count);
}

static void blocks_neon(const struct block_list *blocks, bool bypass_cache,
                        const struct thread_guard *guard)
{
    (void)guard;
    copy_blocks_with((struct stores){copy_line_neon, stream_line_neon, copy_short_plain}, blocks,
                     bypass_cache, (struct thread_guard){0});
}
#endif

const struct copier copiers[] = {
#if defined(__x86_64__)
    {"AVX-512 for Zen 5", is_zen5_or_later, copy_zen5, blocks_avx512, true},
    {"AVX-512", has_avx512, copy_avx512, blocks_avx512, true},
    {"AVX2", has_avx2, copy_avx2, blocks_avx2, true},
#elif defined(__aarch64__)
    {"NEON", always, copy_neon, blocks_neon, false},
#endif
    {"plain C", always, copy_plain, blocks_plain, false},
    {0},
};

static const struct copier *best_copier(void)
{
    static _Atomic(const struct copier *) chosen;
    const struct copier *copier = atomic_load_explicit(&chosen, memory_order_relaxed);
    if (copier)
        return copier;
    for (copier = copiers; !copier->is_usable();)
        copier++;
    atomic_store_explicit(&chosen, copier, memory_order_relaxed);
    return copier;
}

void gather(void *frame, const struct span *spans, size_t count, bool bypass_cache)
{
    best_copier()->copy(bypass_cache ? GATHER_STREAMING : GATHER_CACHED, frame, spans, count);
}

void gather_for_any_reader(void *frame, const struct span *spans, size_t count)
{
    bool bypass_cache = true;
#if defined(__x86_64__)
    /* The string copy is a twentieth slower for a distant reader, and a seventh faster otherwise.
     */
    bypass_cache = best_copier()->copy != copy_zen5 || !suits_string_copy(spans, count);
#endif
    gather(frame, spans, count, bypass_cache);
}

void scatter(const void *frame, const struct span *spans, size_t count, bool bypass_cache)
{
    best_copier()->copy(bypass_cache ? SCATTER_STREAMING : SCATTER_CACHED, (char *)frame, spans,
                        count);
}

void copy_blocks(const struct block_list *blocks, bool bypass_cache)
{
    best_copier()->copy_blocks(blocks, bypass_cache, NULL);
}

const char *why_no_guard(void)
{
    if (!best_copier()->can_guard)
        return "it needs an x86-64 processor with AVX2";
    return rseq_current_sequence() ? NULL : "it needs rseq, which came with glibc 2.35";
}

void copy_blocks_guarded(const struct block_list *blocks, bool bypass_cache,
                         struct copy_guard guard)
{
    const struct thread_guard ours = {guard, rseq_current_sequence()};
    best_copier()->copy_blocks(blocks, bypass_cache, &ours);
    *ours.sequence = 0; /* the kernel would kill us for one in a library that has been unloaded */
}
