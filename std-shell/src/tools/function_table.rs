//! A function table of Windows on x86-64, checked and copied.

/// A `RUNTIME_FUNCTION`. Each field is an offset from the start of the code.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Function {
    start: u32,
    end: u32,
    unwind_info: u32,
}

/// The entries of `table`, sorted as Windows needs them for its binary search.
pub(super) fn checked(table: &[u8], code: &[u8]) -> Result<Vec<Function>, &'static str> {
    let (entries, []) = table.as_chunks::<{ size_of::<Function>() }>() else {
        return Err("it is not an array of RUNTIME_FUNCTION");
    };
    let read = |entry: &[u8; 12]| {
        let field = |index: usize| u32::from_le_bytes(entry.as_chunks().0[index]);
        Function { start: field(0), end: field(1), unwind_info: field(2) }
    };
    let mut functions: Vec<_> = entries.iter().map(read).collect();
    functions.sort_unstable_by_key(|function| function.start);
    for function in &functions {
        if function.start >= function.end || function.end as usize > code.len() {
            return Err("an entry is empty, or lies outside the code");
        }
        check_unwind_info(code.get(function.unwind_info as usize..).unwrap_or_default())?;
    }
    if functions.windows(2).any(|pair| pair[0].end > pair[1].start) {
        return Err("two entries overlap");
    }
    Ok(functions)
}

/// `rest` runs from an `UNWIND_INFO` to the end of the code.
fn check_unwind_info(rest: &[u8]) -> Result<(), &'static str> {
    const OUTSIDE: &str = "an UNWIND_INFO lies outside the code";
    let ([version_and_flags, _, count, _], codes) = rest.split_first_chunk().ok_or(OUTSIDE)?;
    // Windows takes an odd offset for a link to another entry.
    if !rest.as_ptr().cast::<u32>().is_aligned() {
        return Err("an UNWIND_INFO is not aligned to 4");
    }
    if !matches!(version_and_flags & 7, 1 | 2) {
        return Err("an UNWIND_INFO's version is neither 1 nor 2");
    }
    if codes.len() < 2 * usize::from(*count) { Err(OUTSIDE) } else { Ok(()) }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    #[repr(align(4))]
    struct Code([u8; 24]);

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_damaged_table_is_refused_or_sorted_and_inside_the_code(
            damage in prop::collection::vec((0..24usize, prop_oneof![0..30u8, any::<u8>()]), 0..3),
            len in prop_oneof![Just(24), 0..24usize],
        ) {
            let mut code = Code([0; 24]);
            code.0[16..20].copy_from_slice(&[1, 4, 2, 0]);
            let mut table = [8, 16, 16, 0, 8, 16].map(u32::to_le_bytes);
            let table = table.as_flattened_mut();
            damage.iter().for_each(|&(at, byte)| table[at] = byte);
            match checked(&table[..len], &code.0) {
                Ok(functions) => {
                    let bounds = functions.iter().flat_map(|it| [it.start, it.end]);
                    prop_assert!(bounds.chain([24]).is_sorted());
                    prop_assert!(functions.iter().all(|it| it.unwind_info == 16));
                    prop_assert_eq!(functions.len() * 12, len);
                }
                Err(_) => prop_assert!(len < 24 || !damage.is_empty()),
            }
        }
    }
}
