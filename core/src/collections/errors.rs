//! Several errors as one.

use core::fmt;

use super::List;
use crate::platform::Platform;

/// The errors of an operation that carries on after a failure, in the order that they happened.
///
/// The first needs no memory, so it is never lost. Later ones that find none are counted.
pub struct Errors<E, P: Platform> {
    first: Option<E>,
    rest: List<E, P>,
    lost: usize,
}

impl<E, P: Platform> Errors<E, P> {
    /// No errors yet.
    pub(crate) fn new(platform: &P) -> Self {
        Self { first: None, rest: List::new(platform), lost: 0 }
    }

    /// Adds an error.
    pub(crate) fn push(&mut self, error: impl Into<E>) {
        if self.first.is_none() {
            self.first = Some(error.into());
        } else if self.rest.push(error.into()).is_err() {
            self.lost += 1;
        }
    }

    /// The value of `result`, or `None` after adding its error.
    pub(crate) fn note<T>(&mut self, result: Result<T, impl Into<E>>) -> Option<T> {
        result.map_err(|error| self.push(error)).ok()
    }

    /// `Ok` if there are no errors.
    pub(crate) fn into_result(self) -> Result<(), Self> {
        if self.first.is_none() { Ok(()) } else { Err(self) }
    }

    /// How many errors no memory was left to keep.
    pub fn lost(&self) -> usize {
        self.lost
    }

    /// The errors that were kept.
    pub fn iter(&self) -> impl Iterator<Item = &E> + Clone {
        self.first.iter().chain(self.rest.iter())
    }
}

impl<E: fmt::Display, P: Platform> fmt::Display for Errors<E, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, error) in self.iter().enumerate() {
            write!(f, "{}{error}", if index == 0 { "" } else { "; " })?;
        }
        if self.lost > 0 {
            write!(f, "; and {} more, which no memory was left to keep", self.lost)?;
        }
        Ok(())
    }
}

impl<E: fmt::Debug, P: Platform> fmt::Debug for Errors<E, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl<E: fmt::Debug + fmt::Display, P: Platform> core::error::Error for Errors<E, P> {}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn errors_are_joined_and_counted_when_memory_runs_out() {
        let platform = Fake::with_page_size(4096);
        let mut errors = Errors::<&str, _>::new(&platform);
        platform.refuse_everything(1);
        errors.push("first");
        errors.push("lost");
        platform.recover();
        errors.push("third");
        assert_eq!(
            errors.into_result().unwrap_err().to_string(),
            "first; third; and 1 more, which no memory was left to keep"
        );
    }
}
