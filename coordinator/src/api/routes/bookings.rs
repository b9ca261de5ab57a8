//! Booking whole nodes.

use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
};
use remuda_common::{
    api::booking::{Booking, BookingRequest},
    base::{
        error::{ErrorCode, UserError},
        ids::BookingId,
    },
};

use crate::api::{
    ApiError, Shared,
    server::access::{Caller, identity_for_scheduling},
};

/// List the bookings that have not ended
#[utoipa::path(get, path = "/bookings", operation_id = "list_bookings", responses((status = 200, body = Vec<Booking>)))]
pub(crate) async fn list(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<Booking>>, ApiError> {
    let bookings =
        services.leader.read(|cluster| cluster.scheduler().state().bookings().cloned().collect());
    Ok(Json(bookings.await?))
}

/// Book whole machines for a window of time
#[utoipa::path(post, path = "/bookings", request_body = BookingRequest, responses((status = 200, body = Booking), (status = 400, body = UserError)))]
pub(crate) async fn book(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<BookingRequest>, JsonRejection>,
) -> Result<Json<Booking>, ApiError> {
    let Json(request) = body?;
    let user = request.user.as_ref().unwrap_or(caller.name()).clone();
    caller.require_owner(&user, "book machines in that name")?;
    let accounts = services.leader.accounts();
    if let Some(unknown) =
        request.guests.iter().chain([&user]).find(|name| accounts.user(name).is_none())
    {
        return Err(UserError::new(format!("there is no user {unknown}"))
            .code(ErrorCode::NotFound)
            .into());
    }
    identity_for_scheduling(&services, &user).await?;
    let booking = services.leader.book(user, request, caller.is_operator()).await?;
    caller.audit_note.set_detail(format!("booking {}", booking.id));
    Ok(Json(booking))
}

/// Cancel a booking that has no jobs
#[utoipa::path(
    post, path = "/bookings/{id}/cancel", operation_id = "cancel_booking", params(("id" = u64, Path)),
    responses((status = 200, body = Booking), (status = 400, body = UserError), (status = 403, body = UserError))
)]
pub(crate) async fn cancel(
    State(services): Shared,
    caller: Caller,
    id: Result<Path<BookingId>, PathRejection>,
) -> Result<Json<Booking>, ApiError> {
    let id = id?.0;
    let booking =
        services.leader.read(move |cluster| cluster.scheduler().booking(id).cloned()).await??;
    caller.require_owner(&booking.user, "cancel this booking")?;
    services.leader.cancel_booking(id).await?;
    Ok(Json(booking))
}
