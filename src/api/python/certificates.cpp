// The certificates of Blackwell's kernels, for python/gemmsmith/cli/certify.py.
#include <tvm/ffi/container/array.h>

#include "api/python/export.h"
#include "api/python/kernel_source.h"
#include "cuda/device.h"
#include "cuda/instruction_set.h"
#include "launch/certificate.h"

namespace gemmsmith::python {
namespace {

// One for each GPU that could run those kernels.
tvm::ffi::Array<Record> certificates() {
    tvm::ffi::Array<Record> records;
    for (int device = 0; device < cuda::device_count(); ++device) {
        if (cuda::instruction_set_of(device).has_tcgen05) {
            const std::optional<launch::Certificate> found = launch::read_certificate(device);
            records.push_back({{"device", device},
                               {"name", launch::certificate_name(device)},
                               {"exists", found.has_value()},
                               {"obstacle", launch::obstacle_to_tcgen05(device)}});
        }
    }
    return records;
}

bool write_certificate(int device, bool passed, const std::string& finding) {
    return launch::write_certificate(device, {passed, finding});
}

}  // namespace

GEMMSMITH_EXPORT(certificates, certificates)
GEMMSMITH_EXPORT(write_certificate, write_certificate)

}  // namespace gemmsmith::python
