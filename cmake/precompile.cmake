# Most of a file's compile time goes on other people's headers. With GEMMSMITH_PRECOMPILE they are parsed once for each
# set of flags. It is off by default, since it hides a missing #include and defeats ccache's usual settings.

# gemmsmith_precompile(TARGET [HEADER...]) precompiles these headers and the usual standard ones.
function(gemmsmith_precompile target)
    if(GEMMSMITH_PRECOMPILE)
        target_precompile_headers(${target} PRIVATE <algorithm> <array> <bit> <cmath> <cstring> <functional> <limits>
            <map> <optional> <set> <span> <sstream> <string> <string_view> <utility> <vector> ${ARGN})
    endif()
endfunction()

# TARGET must have the flags of OWNER, and uses what that precompiled.
function(gemmsmith_reuse_precompiled target owner)
    if(GEMMSMITH_PRECOMPILE)
        target_precompile_headers(${target} REUSE_FROM ${owner})
    endif()
endfunction()
