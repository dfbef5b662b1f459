//! Arguments and results as they travel: each value at the start of a slot of its own.

use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::{AbiParam, Signature};
use jitport::connection::sps::{Decode, DecodeError, Encode};

pub(super) const SLOT_LEN: usize = 16;

/// The bytes of a whole message, with no length in front.
pub(super) struct Slots(pub(super) Vec<u8>);

impl Slots {
    /// The length of a message. It has one slot even for no values, so that it is too long for a
    /// wrapper result to hold inline.
    pub(super) fn len<T>(values: &[T]) -> usize {
        values.len().max(1) * SLOT_LEN
    }

    /// A host function's answer in the place of results. Its length is not that of any slots.
    pub(super) fn failure(mut text: String) -> Self {
        text.extend(text.len().is_multiple_of(SLOT_LEN).then_some('\0'));
        Self(text.into())
    }

    /// The text of a [`failure`](Self::failure).
    pub(super) fn text(bytes: &[u8]) -> String {
        String::from_utf8_lossy(bytes.strip_suffix(b"\0").unwrap_or(bytes)).into()
    }

    /// Packs `values`, or says how they differ from `types`.
    pub(super) fn pack(values: &[DataValue], types: &[AbiParam]) -> Result<Self, String> {
        let fits = |(value, param): (&DataValue, &AbiParam)| {
            let (given, wanted) = (value.ty(), param.value_type);
            // A vector value does not know its lanes.
            given == wanted
                || given.is_vector() && wanted.is_vector() && given.bits() == wanted.bits()
        };
        if values.len() != types.len() || !values.iter().zip(types).all(fits) {
            let given = Vec::from_iter(values.iter().map(|it| it.ty().to_string())).join(", ");
            let wanted =
                Vec::from_iter(types.iter().map(|it| it.value_type.to_string())).join(", ");
            return Err(format!("({given}) where the signature has ({wanted})"));
        }
        let mut bytes = Vec::with_capacity(Self::len(types));
        for value in values {
            let mut slot = [0; SLOT_LEN];
            value.write_to_slice_ne(&mut slot);
            bytes.extend(slot);
        }
        bytes.resize(Self::len(types), 0);
        Ok(Self(bytes))
    }

    /// The types have passed [`fits_in_slots`].
    pub(super) fn unpack(bytes: &[u8], types: &[AbiParam]) -> Result<Vec<DataValue>, DecodeError> {
        if bytes.len() != Self::len(types) {
            return Err(DecodeError::Invalid("other values than the signature has"));
        }
        let slots = bytes.chunks(SLOT_LEN).zip(types);
        Ok(slots
            .map(|(slot, param)| DataValue::read_from_slice_ne(slot, param.value_type))
            .collect())
    }
}

/// Whether a [`DataValue`] can hold each of the types.
pub(super) fn fits_in_slots(signature: &Signature) -> bool {
    let mut types = signature.params.iter().chain(&signature.returns).map(|it| it.value_type);
    types.all(|ty| (ty.is_lane() || ty.is_vector()) && (1..=SLOT_LEN as u32).contains(&ty.bytes()))
}

impl Encode for Slots {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        put(&self.0);
    }
}

impl Decode<'_> for Slots {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        Ok(Self(std::mem::take(input).to_vec()))
    }
}
