/* Multiplies two block-scaled FP8 matrices on the CPU, adds a bias, and checks every element. */
#include <gemmsmith/gemmsmith.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 5, N = 200, K = 300, BLOCK = 128, N_BLOCKS = (N + BLOCK - 1) / BLOCK, K_BLOCKS = (K + BLOCK - 1) / BLOCK };

/* Small integers and power-of-two scales make the right answer exact. */
enum { CHOICES = 7 };
static const float kValues[CHOICES] = {-3, -2, -1, 0, 1, 2, 3};
static const uint8_t kE4M3Codes[CHOICES] = {0xC4, 0xC0, 0xB8, 0x00, 0x38, 0x40, 0x44};

static uint8_t a[M * K], b[N * K];
static float a_values[M * K], b_values[N * K];
static float a_scales[M * K_BLOCKS], b_scales[N_BLOCKS * K_BLOCKS];
static float bias[N], d[M * N];

static void fill_operand(uint8_t* codes, float* values, int count) {
    for (int i = 0; i < count; ++i) {
        const int choice = rand() % CHOICES;
        codes[i] = kE4M3Codes[choice];
        values[i] = kValues[choice];
    }
}

static void fill_powers_of_two(float* values, int count) {
    for (int i = 0; i < count; ++i) {
        values[i] = 0.5F * (float)(1 << (rand() % 3));
    }
}

static float expected(int row, int column) {
    float sum = bias[column];
    for (int k = 0; k < K; ++k) {
        const float left = a_values[row * K + k] * a_scales[row * K_BLOCKS + k / BLOCK];
        const float right = b_values[column * K + k] * b_scales[column / BLOCK * K_BLOCKS + k / BLOCK];
        sum += left * right;
    }
    return sum;
}

static gemmsmith_status multiply(void) {
    const gemmsmith_tensor a_view = gemmsmith_matrix(a, GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, M, K);
    const gemmsmith_tensor a_scales_view = gemmsmith_matrix(a_scales, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, M, K_BLOCKS);
    const gemmsmith_tensor b_view = gemmsmith_matrix(b, GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, N, K);
    const gemmsmith_tensor b_scales_view =
        gemmsmith_matrix(b_scales, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, N_BLOCKS, K_BLOCKS);
    const gemmsmith_tensor d_view = gemmsmith_matrix(d, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, M, N);
    const gemmsmith_tensor bias_view = gemmsmith_vector(bias, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, N);
    const gemmsmith_gemm_options options = {.size = sizeof(options), .bias = &bias_view};
    return gemmsmith_fp8_gemm_nt(&a_view, &a_scales_view, &b_view, &b_scales_view, &d_view, &options, NULL);
}

int main(void) {
    fill_operand(a, a_values, M * K);
    fill_operand(b, b_values, N * K);
    fill_powers_of_two(a_scales, M * K_BLOCKS);
    fill_powers_of_two(b_scales, N_BLOCKS * K_BLOCKS);
    fill_powers_of_two(bias, N);

    if (multiply() != GEMMSMITH_OK) {
        fprintf(stderr, "%s\n", gemmsmith_last_error());
        return EXIT_FAILURE;
    }
    for (int i = 0; i < M * N; ++i) {
        if (d[i] != expected(i / N, i % N)) {
            fprintf(stderr, "d[%d, %d] is %g, but should be %g\n", i / N, i % N, d[i], expected(i / N, i % N));
            return EXIT_FAILURE;
        }
    }
    printf("gemmsmith %s: %d x %d x %d on the CPU is exact\n", gemmsmith_version(), M, N, K);
    return EXIT_SUCCESS;
}
