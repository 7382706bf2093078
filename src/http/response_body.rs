//! [`ResponseBody`], the response body type of the server-side layers.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

pin_project! {
    /// A response body that comes from the inner service, or that a layer generated, such as the text of a denial.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        kind: ResponseBodyKind<B>,
    }
}

pin_project! {
    #[project = ResponseBodyProjection]
    #[derive(Debug)]
    enum ResponseBodyKind<B> {
        Inner { #[pin] body: B },
        // `None` if empty or already yielded. It is boxed so that the layer does not increase the size of a response.
        Generated { bytes: Option<Box<Bytes>> },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn from_inner(body: B) -> Self {
        Self { kind: ResponseBodyKind::Inner { body } }
    }

    pub(super) fn from_bytes(bytes: Bytes) -> Self {
        let bytes = if bytes.is_empty() { None } else { Some(Box::new(bytes)) };
        Self { kind: ResponseBodyKind::Generated { bytes } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::from_bytes(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            ResponseBodyProjection::Inner { body } => body.poll_frame(cx),
            ResponseBodyProjection::Generated { bytes } => {
                Poll::Ready(bytes.take().map(|bytes| Ok(Frame::data(*bytes))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            ResponseBodyKind::Inner { body } => body.is_end_stream(),
            ResponseBodyKind::Generated { bytes } => bytes.is_none(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            ResponseBodyKind::Inner { body } => body.size_hint(),
            ResponseBodyKind::Generated { bytes } => {
                SizeHint::with_exact(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64))
            }
        }
    }
}
