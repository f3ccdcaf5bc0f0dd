//! The numbers, strings and lists that feature sections are made of.

use ferf_abi::{Malformed, Reader, Writer, printable};

const STRING_ALIGNMENT: usize = 64;

/// A value with one form in a section.
pub(crate) trait Wire: Sized {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed>;
    fn write(&self, w: &mut Writer<'_>);
}

macro_rules! integers {
    ($($int:ident)*) => {$(
        impl Wire for $int {
            fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
                r.$int()
            }

            fn write(&self, w: &mut Writer<'_>) {
                w.$int(*self);
            }
        }
    )*};
}
integers!(i32 u32 u64);

/// Declares structs whose fields are stored one after another.
macro_rules! wire_structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[allow(missing_docs, reason = "fields that need a note have one")]
        pub struct $name { $($(#[$note])* pub $field: $type),* }

        impl Wire for $name {
            fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
                Ok(Self { $($field: Wire::read(r)?),* })
            }

            fn write(&self, w: &mut Writer<'_>) {
                $(self.$field.write(w);)*
            }
        }
    )*};
}
pub(crate) use wire_structs;

/// A feature that says all by being there.
impl Wire for () {
    fn read(_: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(())
    }

    fn write(&self, _: &mut Writer<'_>) {}
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok((A::read(r)?, B::read(r)?))
    }

    fn write(&self, w: &mut Writer<'_>) {
        self.0.write(w);
        self.1.write(w);
    }
}

impl Wire for String {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let room = r.u32()?;
        Ok(printable(r.text(room.into())?).into_owned())
    }

    fn write(&self, w: &mut Writer<'_>) {
        w.u32((self.len() + 1).next_multiple_of(STRING_ALIGNMENT) as u32);
        w.text(self.as_bytes(), STRING_ALIGNMENT);
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let count = r.u32()?;
        read_items(r, count.into())
    }

    fn write(&self, w: &mut Writer<'_>) {
        w.u32(self.len() as u32);
        write_items(self, w);
    }
}

/// The list grows as items are read, so that a false count allocates nothing.
pub(crate) fn read_items<T: Wire>(r: &mut Reader<'_>, count: u64) -> Result<Vec<T>, Malformed> {
    (0..count).map(|_| T::read(r)).collect()
}

pub(crate) fn write_items<T: Wire>(items: &[T], w: &mut Writer<'_>) {
    for item in items {
        item.write(w);
    }
}
