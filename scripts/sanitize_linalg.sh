#!/usr/bin/env bash
# Runs the tests of the linalg kernels under compute-sanitizer. Needs a GPU and the CUDA toolkit.
#
#     [TOOLS="memcheck racecheck"] scripts/sanitize_linalg.sh [PYTEST ARGS ...]
set -euo pipefail
cd "$(dirname "$0")/.."

# Ours are the kernels that take a view, and these few others. The vendor's are not checked.
ours='8Matrices|follow_swaps|10find_level|9normalize|7restore'
for tool in ${TOOLS:-memcheck racecheck}; do
  PULLBACK_REQUIRE_GPU=1 compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no --show-backtrace no \
    --kernel-name "regex=$ours" "${PYTHON:-python3}" -m pytest -q tests/linalg_cuda "$@"
done
