//! Writing the binary formats that tools read.

/// This host's architecture, as ELF and jitdump headers name it.
pub(super) const MACHINE: u16 = cfg_select! {
    target_arch = "x86_64" => libc::EM_X86_64,
    target_arch = "aarch64" => libc::EM_AARCH64,
    _ => libc::EM_NONE,
};

/// Fields one after another, in the host's byte order.
#[derive(Default)]
pub(super) struct Fields(pub(super) Vec<u8>);

impl Fields {
    pub(super) fn u16s(mut self, values: &[u16]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
        self
    }

    pub(super) fn u32s(mut self, values: &[u32]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
        self
    }

    pub(super) fn u64s(mut self, values: &[u64]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
        self
    }

    pub(super) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// A zero inside would shift every field after it, so the text ends there.
    pub(super) fn text(self, text: &[u8]) -> Self {
        self.bytes(text.split(|&byte| byte == 0).next().unwrap_or_default()).bytes(&[0])
    }

    /// Adds zeros up to a multiple of 8 bytes.
    pub(super) fn aligned(mut self) -> Self {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self
    }
}
