// A libcuda.so.1 that runs nothing, unless it is given a Simulator. It models two Hopper GPUs with a context each,
// refuses what the real driver's documented rules refuse, and records the rest. "Device memory" is host memory.
//
// This header is the tests' side door. Any other program can load the stand-in through LD_LIBRARY_PATH.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "cubin.h"

#pragma GCC visibility push(default)
namespace stand_in {

struct GpuModel {
    std::string name = "Stand-in GPU";
    int major = 9;
    int minor = 0;
    int sms = 132;
    int gpcs = 8;
    int shared_bytes_per_cta = 232448;
    int memory_kilohertz = 2619000;
    unsigned largest_cluster = 8;
    bool disguised = false;  // it is a Hopper GPU, whatever capability it reports
};

class Simulator;

// Change it before the first use of the driver.
struct Machine {
    int driver_version = 13000;  // 0 acts as the toolkit's link-time stub
    std::vector<GpuModel> gpus = {{}, {.sms = 114}};
    std::size_t largest_allocation = std::size_t{1} << 30;
    std::string missing_function;
    Simulator* simulator = nullptr;
};

struct Launch {
    std::string kernel;
    int device = 0;
    void* stream = nullptr;
    void* context = nullptr;  // the stream's
    unsigned ctas = 0;
    unsigned threads = 0;
    unsigned cluster = 1;
    unsigned shared_bytes = 0;
    bool dependent = false;
    std::string parameters;          // as many bytes as the cubin declares
    std::array<unsigned, 3> grid{};  // `ctas`, `threads` and `cluster`, by axis
    std::array<unsigned, 3> block{};
    std::array<unsigned, 3> cluster_shape = {1, 1, 1};
};

struct Map {
    int device = 0;
    int type = 0;
    const void* data = nullptr;
    std::vector<std::uint64_t> shape;
    std::vector<std::uint64_t> byte_strides;
    std::vector<std::uint32_t> box;
    int swizzle = 0;
    int l2_promotion = 0;
    unsigned element_bits = 0;
};

struct Allocation {
    int device = 0;
    void* stream = nullptr;
    std::size_t bytes = 0;
    std::uint64_t pool_keeps_bytes = 0;
    bool freed = false;
};

// Read it while no other thread is calling the driver.
struct Record {
    std::vector<Launch> launches;
    std::vector<Map> maps;  // an encoded map starts with its index here
    std::vector<Allocation> allocations;
    std::map<std::string, int, std::less<>> calls;  // by the function's name
    int loaded_modules = 0;
};

// Runs the kernels: see tests/simulator/. Its functions are called one at a time.
class Simulator {
public:
    virtual ~Simulator() = default;
    virtual Cubin load(const void* image) = 0;
    virtual void run(const KernelInfo& kernel, const Launch& launch, void** parameters, int resident_clusters) = 0;
    virtual void encode(const Map& map, void* encoded) = 0;
    virtual void allocate(void* memory, std::size_t bytes) = 0;
    virtual void free(void* memory) = 0;
    virtual void fill(void* memory, std::uint32_t value, std::size_t value_bytes, std::size_t count) = 0;
};

// What a Simulator throws. The call then fails, and cuGetErrorString gives the text.
struct Failure {
    std::string text;
};

Machine& machine();
Record& record();

void* create_stream(int device);

// A green context with that many SMs, or with 0 a context such as cuCtxCreate makes.
void* create_context(int device, int green_sms);
void* create_stream_in(void* context);
void* thread_context();
void set_thread_context(void* context);

// Captures in the global mode, where loading or allocating on any thread spoils the capture unless it is relaxed.
void begin_capture(void* stream);
// Whether the capture is still valid.
bool end_capture(void* stream);

// The device of this thread's context, or -1.
int thread_device();
// What cudaSetDevice does.
void set_thread_device(int device);

}  // namespace stand_in
#pragma GCC visibility pop
