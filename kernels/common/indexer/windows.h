// Which keys each query of the indexer sees. The bounds are in device memory, where the host cannot check them, so
// every backend reads them through window_of, which clamps them to the tensors.
#pragma once

#include "kernels/common/schedule/grouping.h"

namespace gemmsmith {

// Queries come in requests of `tokens` each. An unpaged call is one request. Strides count elements.
struct Windows {
    const int* starts = nullptr;  // one for each token; null when every window starts at key 0
    const int* ends = nullptr;
    i64 start_stride = 0;
    i64 end_request_stride = 0;
    i64 end_token_stride = 0;
    int requests = 1;
    int tokens = 1;
    int keys = 0;         // no window reaches past this many
    int longest = 0;      // and none holds more than this many
    bool causal = false;  // `ends` has only the last token's end, and each token before it sees one key fewer
};

// `load` takes a `const int&` and returns its value.
template <typename Load>
constexpr Span window_of(const Windows& windows, int request, int token, const Load& load) {
    const int start = windows.starts == nullptr ? 0 : load(windows.starts[token * windows.start_stride]);
    const i64 end = load(windows.ends[request * windows.end_request_stride + token * windows.end_token_stride]);
    const int first = clamp_to(start, windows.keys);
    const int last = clamp_to(windows.causal ? end - (windows.tokens - 1 - token) : end, windows.keys);
    return {first, clamp_to(last - first, windows.longest)};
}

// A page number that is out of range reads the nearest page that exists.
constexpr int clamp_page(int number, int pages) {
    return smaller(larger(number, 0), pages - 1);
}

}  // namespace gemmsmith
