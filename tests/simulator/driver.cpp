// Puts the simulator behind the stand-in driver, and exports what simulator.py needs beside the driver's own functions.
#include <cstring>
#include <list>
#include <stdexcept>

#include "image.h"
#include "model/scheduler.h"
#include "model/tensor_map.h"
#include "stand_in.h"

namespace simulator {
namespace {

using Editor = const char* (*)(const char* ptx);

struct LoadedKernel {
    std::string ptx;
    Kernel kernel;
};

class Driver : public stand_in::Simulator {
public:
    // The image is PTX, after the zeros that nvrtc.cpp puts first.
    stand_in::Cubin load(const void* image) override {
        const char* ptx = static_cast<const char*>(image);
        ptx += *ptx == '\0' ? kEmptyHeaderBytes : 0;
        report("the PTX", [&] { kernels.push_back({ptx, parse(ptx)}); });
        const Kernel& kernel = kernels.back().kernel;
        stand_in::KernelInfo info{.max_threads = static_cast<unsigned>(kernel.max_threads),
                                  .static_shared_bytes = kernel.dynamic_shared_address - kFirstSharedAddress,
                                  .code = &kernels.back()};
        // Without ptxas, all that is known of a kernel's registers is what its launch bounds promise.
        if (kernel.min_ctas_per_sm > 0) {
            info.max_ctas_per_sm = kernel.min_ctas_per_sm;
        }
        return {kernel.capability, {{kernel.name, info}}};
    }

    void run(const stand_in::KernelInfo& info, const stand_in::Launch& shape, void** parameters,
             int resident_clusters) override {
        LoadedKernel& loaded = *static_cast<LoadedKernel*>(info.code);
        Launch launch{.grid = shape.grid,
                      .block = shape.block,
                      .cluster = shape.cluster_shape,
                      .dynamic_shared_bytes = shape.shared_bytes,
                      .dependent = shape.dependent,
                      .sms = static_cast<u32>(stand_in::machine().gpus[shape.device].sms),
                      .resident_clusters = static_cast<u32>(resident_clusters),
                      .parameters = std::vector<u8>(loaded.kernel.parameter_bytes),
                      .seed = seed,
                      .checks_races = checks_races,
                      .tolerated_reads = tolerated_reads};
        for (const Parameter& parameter : loaded.kernel.parameters) {
            std::memcpy(&launch.parameters[parameter.offset], *parameters++, parameter.bytes);
        }
        report(join(shape.kernel, " with seed ", seed), [&] {
            if (resident_clusters == 0) {
                fault("invalid launch: not even one cluster fits on the GPU");
            }
            std::optional<Kernel> edited =
                editor == nullptr ? std::nullopt : std::optional(parse(editor(loaded.ptx.c_str())));
            simulator::run(edited ? *edited : loaded.kernel, std::move(launch), memory);
        });
    }

    void encode(const stand_in::Map& given, void* encoded) override {
        TensorMap map{.type = static_cast<u32>(given.type),
                      .element_bits = given.element_bits,
                      .rank = static_cast<u32>(given.shape.size()),
                      .swizzle_bytes = 16U << given.swizzle,
                      .address = reinterpret_cast<u64>(given.data)};
        std::ranges::copy(given.box, map.box.begin());
        std::ranges::copy(given.shape, map.shape.begin());
        std::ranges::copy(given.byte_strides, map.byte_strides.begin());
        std::memcpy(encoded, &map, sizeof(map));
    }

    void allocate(void* start, std::size_t bytes) override {
        std::memset(start, kPoison, bytes);
        memory.add(start, bytes);
    }

    void free(void* start) override { memory.remove(start); }

    void fill(void* start, u32 value, std::size_t value_bytes, std::size_t count) override {
        const auto address = reinterpret_cast<u64>(start);
        if (memory.find(address, value_bytes * count) == nullptr) {
            throw stand_in::Failure{
                join("out of bounds: a memset of ", value_bytes * count, " bytes ", memory.describe_miss(address))};
        }
        for (std::size_t i = 0; i < count; ++i) {
            std::memcpy(static_cast<u8*>(start) + i * value_bytes, &value, value_bytes);
        }
    }

    std::list<LoadedKernel> kernels;
    GlobalMemory memory;
    u64 seed = 0;
    bool checks_races = true;
    std::set<std::string> tolerated_reads;
    Editor editor = nullptr;

private:
    static void report(const std::string& subject, const std::function<void()>& work) {
        try {
            work();
        } catch (const Fault& found) {
            throw stand_in::Failure{join(found.text, "\n  in ", subject)};
        } catch (const std::logic_error& error) {
            throw stand_in::Failure{join("unknown form of PTX (", error.what(), ")\n  in ", subject)};
        }
    }
};

Driver& driver() {
    static Driver only;
    return only;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// All GPUs must be added before the driver's first use.
void simulator_add_gpu(int capability, int sms, int shared_bytes_per_cta) {
    constexpr int kSmsPerGpc = 18;
    stand_in::Machine& machine = stand_in::machine();
    if (machine.simulator == nullptr) {
        machine = {.gpus = {}, .simulator = &driver()};
    }
    machine.gpus.push_back({.name = "Simulated GPU",
                            .major = capability / 10,
                            .minor = capability % 10,
                            .sms = sms,
                            .gpcs = (sms + kSmsPerGpc - 1) / kSmsPerGpc,
                            .shared_bytes_per_cta = shared_bytes_per_cta});
}

// `editor` may be null. Otherwise each launch runs what it makes of the kernel's PTX.
void simulator_select(int device, u64 seed, bool checks_races, Editor editor) {
    stand_in::set_thread_device(device);
    driver().seed = seed;
    driver().checks_races = checks_races;
    driver().editor = editor;
}

// Lets kernels touch this memory. What overlaps counts as one, and is removed by its first address.
void simulator_add_memory(const void* start, u64 bytes) {
    driver().memory.add(start, bytes);
}

void simulator_remove_memory(const void* start) {
    driver().memory.remove(start);
}

// Takes a `file:line`. It counts for the kernels that have not run yet.
void simulator_tolerate_racy_reads(const char* place) {
    driver().tolerated_reads.insert(place);
}

// Names the source file of each instruction that has run so far.
void simulator_list_files(void (*visit)(const char* path)) {
    for (const LoadedKernel& loaded : driver().kernels) {
        const Kernel& kernel = loaded.kernel;
        std::set<int> files;
        for (const Instruction& instruction : kernel.code) {
            for (int line = instruction.action ? instruction.source_line : -1; line >= 0;) {
                files.insert(kernel.source_lines[line].file);
                line = kernel.source_lines[line].inlined_at;
            }
        }
        for (const int file : files) {
            visit(kernel.files.at(file).c_str());
        }
    }
}
}
#pragma GCC visibility pop

}  // namespace simulator
