#pragma once

namespace heddle {

/// Opens /dev/null as each of stdin, stdout and stderr that is closed. Otherwise the next file or shared memory to be
/// opened would get its descriptor, and with it all that the program prints. It also runs before `main`.
void reserve_standard_streams();

/// Takes the result of `open`, and moves it if it has the number of a stream that the program has closed since.
[[nodiscard]] int above_standard_streams(int descriptor);

}  // namespace heddle
