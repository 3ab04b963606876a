#include "backends/obj/crc.h"

#include <endian.h>
#include <pthread.h>
#include <string.h>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#define CRC32C_WORD _mm_crc32_u64
#elif defined(__aarch64__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define WITH_INSTRUCTION __attribute__((target("+crc")))
#define HAS_INSTRUCTION (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define CRC32C_WORD __crc32cd
#endif

/* Bits are reflected: the highest is the coefficient of x^0. */
#define ONE 0x80000000U
#define WORD sizeof(uint64_t)
#define LANE_BYTES ((size_t)4096)

static const uint64_t polynomials[CRC_KINDS] = {0x82F63B78, 0xEDB88320, 0x9A6C9329AC4BC9B5};
static uint64_t tables[CRC_KINDS][WORD][256]; /* by the zero bytes that follow a byte */
static uint32_t past_lane[4][256];            /* each byte of a CRC32C, LANE_BYTES zeros later */

static uint32_t multiply(uint32_t a, uint32_t b)
{
    uint32_t product = 0;
    for (; a; a <<= 1) {
        product ^= a & ONE ? b : 0;
        b = (b >> 1) ^ (b & 1 ? (uint32_t)polynomials[CRC32C] : 0);
    }
    return product;
}

uint32_t crc32c_share(uint32_t crc, uint64_t bytes_after)
{
    for (uint32_t power = ONE >> 8; bytes_after; bytes_after >>= 1) {
        crc = bytes_after & 1 ? multiply(crc, power) : crc;
        power = multiply(power, power);
    }
    return crc;
}

static void fill_tables(void)
{
    uint32_t lane = crc32c_share(ONE, LANE_BYTES);
    for (uint32_t byte = 0; byte < 256; byte++) {
        for (size_t kind = 0; kind < CRC_KINDS; kind++) {
            uint64_t crc = byte;
            for (size_t bit = 0; bit < 8 * WORD; bit++) {
                crc = (crc >> 1) ^ (crc & 1 ? polynomials[kind] : 0);
                tables[kind][bit / 8][byte] = crc;
            }
        }
        for (size_t i = 0; i < 4; i++)
            past_lane[i][byte] = multiply(byte << 8 * i, lane);
    }
}

static uint64_t word_at(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return le64toh(word);
}

#ifdef CRC32C_WORD
static uint64_t skip_lane(uint64_t crc)
{
    return past_lane[0][crc & 0xFF] ^ past_lane[1][crc >> 8 & 0xFF] ^
           past_lane[2][crc >> 16 & 0xFF] ^ past_lane[3][crc >> 24 & 0xFF];
}

/* Takes whole words. The instruction needs three cycles, so three lanes run at once. */
static WITH_INSTRUCTION uint64_t by_instruction(uint64_t crc, const uint8_t *bytes, size_t length)
{
    for (; length >= 3 * LANE_BYTES; bytes += 3 * LANE_BYTES, length -= 3 * LANE_BYTES) {
        uint64_t second = 0;
        uint64_t third = 0;
        for (size_t at = 0; at < LANE_BYTES; at += WORD) {
            crc = CRC32C_WORD(crc, word_at(bytes + at));
            second = CRC32C_WORD(second, word_at(bytes + LANE_BYTES + at));
            third = CRC32C_WORD(third, word_at(bytes + 2 * LANE_BYTES + at));
        }
        crc = skip_lane(skip_lane(crc) ^ second) ^ third;
    }
    for (size_t at = 0; at < length; at += WORD)
        crc = CRC32C_WORD(crc, word_at(bytes + at));
    return crc;
}
#endif

uint64_t crc_update(enum crc_kind kind, uint64_t crc, const void *data, size_t length)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    const uint64_t mask = kind == CRC64NVME ? UINT64_MAX : UINT32_MAX;
    const uint8_t *bytes = data;
    size_t at = 0;
    crc ^= mask;
#ifdef CRC32C_WORD
    if (kind == CRC32C && HAS_INSTRUCTION) {
        at = length - length % WORD;
        crc = by_instruction(crc, bytes, at);
    }
#endif
    for (; at + WORD <= length; at += WORD) {
        uint64_t word = crc ^ word_at(bytes + at);
        crc = 0;
        for (size_t i = 0; i < WORD; i++)
            crc ^= tables[kind][WORD - 1 - i][word >> 8 * i & 0xFF];
    }
    for (; at < length; at++)
        crc = tables[kind][0][(crc ^ bytes[at]) & 0xFF] ^ (crc >> 8);
    return crc ^ mask;
}
