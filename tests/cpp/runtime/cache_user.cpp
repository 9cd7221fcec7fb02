// Stands for an installed program. The cache's tests copy it, move it and run it.
#include "support.h"

int main() {
    using namespace gemmsmith;
    return jit::find_or_compile(test::tiny_kernel(), test::kTarget).cubin.empty() ? 1 : 0;
}
