//! UndefinedBehaviorSanitizer's packet.
//!
//! ```text
//! word  0    1     2        4        6        7, byte 0   7, byte 1
//!       pc   data  value 0  value 1  value 2  check       fatal
//! ```
//!
//! The device leaves the other bytes as they were.

use core::fmt;

use crate::platform::Addr;

/// A failed check for undefined behavior.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UndefinedBehavior {
    /// Which check failed.
    pub check: Check,
    /// Where the code called the sanitizer.
    pub pc: Addr,
    /// The address, in the image, of the check's source location and types.
    pub data: Addr,
    /// Whether the device traps after sending this.
    pub fatal: bool,
    values: [u64; 3],
}

impl UndefinedBehavior {
    pub(super) fn decode(&[pc, data, first, _, second, _, third, tail]: &[u64; 8]) -> Self {
        let [check, fatal, ..] = tail.to_le_bytes();
        let check = Check::from_number(check);
        let mut values = [first, second, third];
        values[check.operands().len()..].fill(0);
        Self { check, pc: Addr::new(pc), data: Addr::new(data), fatal: fatal != 0, values }
    }

    /// The bits of the values that were checked, in the order that the [`Check`] lists them. Of a
    /// value wider than 64 bits, this is the address.
    pub fn values(&self) -> &[u64] {
        &self.values[..self.check.operands().len()]
    }
}

impl fmt::Display for UndefinedBehavior {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = if self.fatal { "fatal " } else { "" };
        write!(f, "{severity}undefined behavior at pc {}: {}", self.pc, self.check)?;
        for (name, value) in self.check.operands().iter().zip(self.values) {
            write!(f, ", {name} {value:#x}")?;
        }
        Ok(())
    }
}

macro_rules! checks {
    ($($number:literal $name:ident $meaning:literal [$($operand:literal),*];)*) => {
        /// A kind of undefined behavior, with the names of its values.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Check {
            $(
                #[doc = concat!($meaning $(, ", `", $operand, "`")*)]
                $name,
            )*
            /// a check that this version does not know, with all three values
            Unknown(u8),
        }

        impl Check {
            fn from_number(number: u8) -> Self {
                match number {
                    $($number => Self::$name,)*
                    _ => Self::Unknown(number),
                }
            }

            fn operands(self) -> &'static [&'static str] {
                match self {
                    $(Self::$name => &[$($operand),*],)*
                    Self::Unknown(_) => &["first", "second", "third"],
                }
            }
        }

        impl fmt::Display for Check {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$name => f.write_str($meaning),)*
                    Self::Unknown(number) => write!(f, "check number {number} failed"),
                }
            }
        }
    };
}

checks! {
    0 TypeMismatch "a pointer is null, misaligned or to too small an object" ["pointer"];
    1 AlignmentAssumption "an assumed alignment does not hold" ["pointer", "alignment", "offset"];
    2 AddOverflow "an addition overflowed" ["left", "right"];
    3 SubtractOverflow "a subtraction overflowed" ["left", "right"];
    4 MultiplyOverflow "a multiplication overflowed" ["left", "right"];
    5 NegateOverflow "a negation overflowed" ["value"];
    6 DivideOverflow "a division was by zero or overflowed" ["left", "right"];
    7 ShiftOutOfBounds "a shift is out of range" ["left", "right"];
    8 OutOfBounds "an array index is out of bounds" ["index"];
    9 LocalOutOfBounds "an access is outside its object" [];
    10 VlaBound "a variable-length array's length is not positive" ["length"];
    11 FloatCastOverflow "a floating-point value does not fit its new type" ["value"];
    12 InvalidLoad "a loaded value is not valid for its type" ["value"];
    13 ImplicitConversion "an implicit conversion changed a value" ["from", "to"];
    14 InvalidBuiltin "a builtin got an invalid argument" [];
    15 InvalidObjcCast "an Objective-C cast is invalid" ["pointer"];
    16 NonnullArgument "an argument with the nonnull attribute is null" [];
    17 NullabilityArgument "an argument declared _Nonnull is null" [];
    18 NonnullReturn "a result with the returns_nonnull attribute is null" ["location"];
    19 NullabilityReturn "a result declared _Nonnull is null" ["location"];
    20 PointerOverflow "pointer arithmetic overflowed" ["base", "result"];
    21 FunctionType "a function was called through a pointer of another type" ["function"];
    22 ControlFlowIntegrity "a control-flow integrity check failed" ["target", "is vtable"];
    23 Unreachable "code marked unreachable was reached" [];
    24 MissingReturn "a function ended without returning a value" [];
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    const STALE: u64 = 0xdead_dead_dead_dead;

    fn decode(check: u8, fatal: u8, stale: u64) -> UndefinedBehavior {
        let tail = stale << 16 | u64::from(fatal) << 8 | u64::from(check);
        UndefinedBehavior::decode(&[0x1a4, 0x2000, 0x7fff_ffff, stale, 1, stale, stale, tail])
    }

    #[test]
    fn a_report_holds_the_values_of_its_check_and_no_stale_bytes() {
        let report = decode(2, 1, STALE);
        assert_eq!(report, decode(2, 1, 0));
        assert_eq!((report.data.get(), report.values()), (0x2000, &[0x7fff_ffff, 1][..]));
        assert_eq!(
            report.to_string(),
            "fatal undefined behavior at pc 0x1a4: an addition overflowed, left 0x7fffffff, right 0x1"
        );
    }

    #[test]
    fn a_check_from_a_later_llvm_keeps_its_number_and_values() {
        assert_eq!(decode(24, 0, 0).check, Check::MissingReturn);
        assert_eq!(
            decode(25, 0, 3).to_string(),
            "undefined behavior at pc 0x1a4: check number 25 failed, \
             first 0x7fffffff, second 0x1, third 0x3"
        );
    }
}
