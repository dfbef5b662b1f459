//! LLVM's Simple Packed Serialization. Bytes that do not decode fail the test.

/// LLVM's `Error`: `None` is success. On the wire it is the same as an optional string.
pub(crate) type Error = Option<String>;

/// LLVM's `Expected<T>`.
pub(crate) type Expected<T> = Result<T, String>;

pub(crate) fn encode(value: impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.put(&mut bytes);
    bytes
}

#[track_caller]
pub(crate) fn decode<T: Decode>(mut bytes: &[u8]) -> T {
    let value = T::take(&mut bytes);
    assert!(bytes.is_empty(), "bytes are left over: {bytes:x?}");
    value
}

pub(crate) trait Encode {
    fn put(&self, bytes: &mut Vec<u8>);
}

pub(crate) trait Decode {
    fn take(bytes: &mut &[u8]) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Encode for $type {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }

        impl Decode for $type {
            fn take(bytes: &mut &[u8]) -> Self {
                let (value, rest) = bytes.split_first_chunk().expect("the payload is too short");
                *bytes = rest;
                Self::from_le_bytes(*value)
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, i32, i64);

macro_rules! tuples {
    ($(($($type:ident $field:tt),*)),*) => {$(
        impl<$($type: Encode),*> Encode for ($($type,)*) {
            fn put(&self, bytes: &mut Vec<u8>) {
                $(self.$field.put(bytes);)*
            }
        }

        impl<$($type: Decode),*> Decode for ($($type,)*) {
            fn take(bytes: &mut &[u8]) -> Self {
                ($($type::take(bytes),)*)
            }
        }
    )*};
}
tuples!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3));

impl<T: Encode + ?Sized> Encode for &T {
    fn put(&self, bytes: &mut Vec<u8>) {
        T::put(self, bytes);
    }
}

impl Encode for bool {
    fn put(&self, bytes: &mut Vec<u8>) {
        u8::from(*self).put(bytes);
    }
}

impl<T: Encode> Encode for [T] {
    fn put(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).put(bytes);
        self.iter().for_each(|item| item.put(bytes));
    }
}

impl<T: Encode, const N: usize> Encode for [T; N] {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.as_slice().put(bytes);
    }
}

impl Encode for str {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.as_bytes().put(bytes);
    }
}

impl Decode for () {
    fn take(_: &mut &[u8]) {}
}

impl Decode for bool {
    fn take(bytes: &mut &[u8]) -> Self {
        let byte = u8::take(bytes);
        assert!(byte <= 1, "{byte} is not a bool");
        byte == 1
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn take(bytes: &mut &[u8]) -> Self {
        (0..u64::take(bytes)).map(|_| T::take(bytes)).collect()
    }
}

impl Decode for String {
    fn take(bytes: &mut &[u8]) -> Self {
        Self::from_utf8(Vec::take(bytes)).expect("the text is UTF-8")
    }
}

impl<T: Decode> Decode for Option<T> {
    fn take(bytes: &mut &[u8]) -> Self {
        bool::take(bytes).then(|| T::take(bytes))
    }
}

impl<T: Decode> Decode for Expected<T> {
    fn take(bytes: &mut &[u8]) -> Self {
        if bool::take(bytes) { Ok(T::take(bytes)) } else { Err(String::take(bytes)) }
    }
}
