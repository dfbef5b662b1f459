//! Boxes a handler. If a port ends because the server has failed, the handler is given that cause.

use std::sync::Arc;

use super::status::Status;
use crate::ring::{ClientId, Handled, Handler, Request, RingError};

pub(super) struct AnyHandler<'h> {
    pub(super) handler: Box<dyn Handler + Send + 'h>,
    pub(super) status: Arc<Status>,
}

impl Handler for AnyHandler<'_> {
    #[inline]
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        self.handler.handle(request)
    }

    fn attached(&mut self, client: ClientId) {
        self.handler.attached(client);
    }

    fn detached(&mut self, client: ClientId, why: RingError) {
        match (self.status.check(), why) {
            // The client is still the parent's.
            (Err(RingError::Inherited), _) => {}
            (Err(cause), RingError::Closed | RingError::PeerGone) => {
                self.handler.detached(client, cause)
            }
            _ => self.handler.detached(client, why),
        }
    }
}
