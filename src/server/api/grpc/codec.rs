//! Protobuf for small messages. tonic's own codec allocates 8 KiB for each direction of each call.

use std::any::TypeId;
use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;
use tonic::codec::{BufferSettings, DecodeBuf, Decoder, EncodeBuf, Encoder};

use super::wire::RateLimitRequest;
use crate::model::MAX_DESCRIPTORS;
use crate::runtime::Refusal;

const BUFFER_BYTES: usize = 256;
const YIELD_BYTES: usize = 32 << 10;

pub(crate) struct Codec<Out, In>(PhantomData<fn(Out) -> In>);

impl<Out, In> Default for Codec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out: Message + 'static, In: Message + Default + 'static> tonic::codec::Codec for Codec<Out, In> {
    type Encode = Out;
    type Decode = In;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Out: Message, In> Encoder for Codec<Out, In> {
    type Item = Out;
    type Error = Status;

    fn encode(&mut self, message: Out, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, YIELD_BYTES)
    }
}

impl<Out, In: Message + Default + 'static> Decoder for Codec<Out, In> {
    type Item = In;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<In>, Status> {
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        if TypeId::of::<In>() == TypeId::of::<RateLimitRequest>() && has_too_many_descriptors(&bytes) {
            return Err(Status::invalid_argument(Refusal::TooManyDescriptors.to_string()));
        }
        In::decode(bytes).map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, YIELD_BYTES)
    }
}

/// An empty descriptor takes two bytes, so 4 MiB could decode to two million of them before being refused.
fn has_too_many_descriptors(request: &[u8]) -> bool {
    const DESCRIPTORS_FIELD: u32 = 2;
    let mut rest = request;
    let fields = std::iter::from_fn(|| {
        let (field, kind) = decode_key(&mut rest).ok()?;
        skip_field(kind, field, &mut rest, DecodeContext::default()).ok().map(|()| field)
    });
    request.len() > 2 * MAX_DESCRIPTORS
        && fields.filter(|&field| field == DESCRIPTORS_FIELD).nth(MAX_DESCRIPTORS).is_some()
}
