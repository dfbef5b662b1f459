//! The functions that the tests load.

cfg_select! {
    target_arch = "x86_64" => {
        /// `lea eax, [rdi + 1]; ret`
        pub(crate) const INCREMENT: &[u8] = &[0x8d, 0x47, 0x01, 0xc3];
        /// `jmp .`
        pub(crate) const SPIN: &[u8] = &[0xeb, 0xfe];
        /// A `nop` of four bytes, then `mov [8], eax`
        pub(crate) const STORE_TO_EIGHT: &[u8] = &[0x0f, 0x1f, 0x40, 0, 0x89, 0x04, 0x25, 8, 0, 0, 0];
        /// `call .`
        pub(crate) const RECURSE: &[u8] = &[0xe8, 0xfb, 0xff, 0xff, 0xff];
        /// `mov eax, SYS_fork; syscall; test eax, eax; jnz 1f; mov eax, SYS_pause; syscall; 1: ret`
        pub(crate) const FORK_A_SLEEPER: &[u8] = &[
            0xb8, 57, 0, 0, 0, 0x0f, 0x05, 0x85, 0xc0, 0x75, 0x07, 0xb8, 34, 0, 0, 0, 0x0f, 0x05, 0xc3,
        ];
    }
    target_arch = "aarch64" => {
        macro_rules! words {
            ($($word:literal),* $(,)?) => { [$(u32::to_le_bytes($word)),*].as_flattened() };
        }

        /// `add w0, w0, 1; ret`
        pub(crate) const INCREMENT: &[u8] = words![0x1100_0400, 0xd65f_03c0];
        /// `b .`
        pub(crate) const SPIN: &[u8] = words![0x1400_0000];
        /// `mov x1, 8; str w0, [x1]`
        pub(crate) const STORE_TO_EIGHT: &[u8] = words![0xd280_0101, 0xb900_0020];
        /// `stp x29, x30, [sp, -16]!; bl . - 4`
        pub(crate) const RECURSE: &[u8] = words![0xa9bf_7bfd, 0x97ff_ffff];
        pub(crate) const FORK_A_SLEEPER: &[u8] = words![
            0xd280_0220, // mov x0, SIGCHLD
            0xd280_0001, // mov x1, 0
            0xd280_1b88, // mov x8, SYS_clone
            0xd400_0001, // svc 0
            0xb500_00a0, // cbnz x0, 1f
            0xd280_0002, // mov x2, 0
            0xd280_0003, // mov x3, 0
            0xd280_0928, // mov x8, SYS_ppoll
            0xd400_0001, // svc 0
            0xd65f_03c0, // 1: ret
        ];
    }
}
