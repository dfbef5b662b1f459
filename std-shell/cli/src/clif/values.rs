//! Values, spelt as a `; run:` line spells them.

use jitport_cranelift::cranelift_codegen::data_value::DataValue;
use jitport_cranelift::cranelift_codegen::ir::{AbiParam, Type};

pub(super) fn list(values: &[DataValue], types: &[AbiParam]) -> String {
    let each = values.iter().zip(types).map(|(value, param)| one(value, param.value_type));
    Vec::from_iter(each).join(", ")
}

pub(super) fn results(values: &[DataValue], types: &[AbiParam]) -> String {
    if values.len() == 1 { list(values, types) } else { format!("[{}]", list(values, types)) }
}

/// By itself a vector shows as one long number.
fn one(value: &DataValue, ty: Type) -> String {
    if !ty.is_vector() {
        return value.to_string();
    }
    let (mut bytes, lane) = ([0; 16], ty.lane_type());
    value.write_to_slice_le(&mut bytes);
    let lanes = bytes.chunks(lane.bytes() as usize).take(ty.lane_count() as usize);
    let lanes = lanes.map(|bytes| DataValue::read_from_slice_le(bytes, lane).to_string());
    format!("[{}]", Vec::from_iter(lanes).join(" "))
}
