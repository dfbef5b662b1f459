// What the headers for LLVM share. It is not for programs to include.

#ifndef JITPORT_LLVM_ERRORS_H
#define JITPORT_LLVM_ERRORS_H

#include <jitport.h>

#include <llvm/ADT/Twine.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/Support/Error.h>

#include <system_error>

#if LLVM_VERSION_MAJOR < 19
#error "jitport needs LLVM 19 or later"
#endif

namespace jitport {

namespace detail {

inline llvm::Error failure(const llvm::Twine &message, std::error_code code) {
  return llvm::make_error<llvm::StringError>("jitport: " + message, code);
}

inline llvm::Error failure(const llvm::Twine &message) {
  return failure(message, llvm::inconvertibleErrorCode());
}

// The outcome of this thread's latest call of the C library.
inline llvm::Error checked(jitport_status status) {
  if (status == JITPORT_OK)
    return llvm::Error::success();
  const jitport_error &error = *jitport_last_error();
  return error.os_error ? failure(error.message, {error.os_error, std::generic_category()})
                        : failure(error.message);
}

inline void add(llvm::Error &errors, llvm::Error error) {
  errors = llvm::joinErrors(std::move(errors), std::move(error));
}

} // namespace detail

} // namespace jitport

#endif // JITPORT_LLVM_ERRORS_H
