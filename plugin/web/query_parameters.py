"""Rejecting query parameters that a route would ignore, such as a misspelt filter."""

from http import HTTPStatus

from fastapi import HTTPException, Request


async def reject_unknown_parameters(request: Request) -> None:
    """Raise HTTPException for a parameter that is repeated, or is not in the OpenAPI document."""
    if not request.query_params:
        return
    operation = request.app.openapi()["paths"][request.scope["route"].path][request.method.lower()]
    known_names = [
        parameter["name"]
        for parameter in operation.get("parameters", ())
        if parameter["in"] == "query"
    ]
    for name in request.query_params:
        if name not in known_names:
            message = (
                f"Unknown parameter {name!r}. This route takes: {', '.join(known_names) or 'none'}."
            )
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, message)
        if len(request.query_params.getlist(name)) > 1:
            message = f"The parameter {name!r} is given more than once."
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, message)
