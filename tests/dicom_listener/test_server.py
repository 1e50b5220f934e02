import socket
import struct
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from pydicom import uid
from pynetdicom import build_context

from dicom_listener.client.association import open_association
from dicom_listener.config import DicomServerConfig, PeerConfig
from dicom_listener.errors import PeerError
from dicom_listener.header import read_header
from dicom_listener.server import DicomServer
from testkit import certificates, dicom, requirements
from testkit.dicom import build_study
from testkit.processes import run_process, wait_until


class CallbackRecorder:
    def __init__(self):
        self.files, self.rejections, self.refused_contexts = [], [], []

    def store_object(self, chunks, calling_ae_title, address):
        self.files.append(b"".join(chunks))

    def record_commitment(self, report):
        raise AssertionError("no storage commitment was requested")

    def record_rejected_association(self, calling_ae_title, address, reason):
        self.rejections.append((calling_ae_title, reason))

    def record_refused_contexts(self, calling_ae_title, address, contexts):
        self.refused_contexts += contexts


@contextmanager
def run_server(**settings):
    recorder = CallbackRecorder()
    server = DicomServer(
        DicomServerConfig(port=0, allowed_callers=["PACS"], **settings), recorder, ["ARCHIVE"]
    )
    recorder.port = server.port
    server.start()
    try:
        yield recorder
    finally:
        server.stop()


def send_echo(port, *options, calling_ae_title="PACS", called_ae_title="ANTRUM"):
    return (
        run_process(
            requirements.require_tool("echoscu"),
            "-aet",
            calling_ae_title,
            "-aec",
            called_ae_title,
            *options,
            "127.0.0.1",
            port,
        ).returncode
        == 0
    )


def connect_to_server(port, calling_ae_title="PACS", contexts=()):
    return open_association(
        PeerConfig(ae_title="ANTRUM", host="127.0.0.1", port=port), calling_ae_title, contexts
    )


def send_image(port, image, calling_ae_title="PACS"):
    with connect_to_server(
        port,
        calling_ae_title,
        [build_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)],
    ) as association:
        return association.send_c_store(image).get("Status")


def test_server_rejects_unknown_calling_or_called_ae_title():
    with run_server() as recorder:
        assert send_echo(recorder.port)
        assert not send_echo(recorder.port, calling_ae_title="UNKNOWN")
        assert not send_echo(recorder.port, called_ae_title="OTHER")
        wait_until(lambda: len(recorder.rejections) == 2)
    assert sorted(recorder.rejections) == [
        ("PACS", "unknown called AE title OTHER"),
        ("UNKNOWN", "not in allowed_callers"),
    ]


@pytest.mark.parametrize(("network", "is_accepted"), [("127.0.0.0/8", True), ("127.0.0.9", False)])
def test_server_enforces_caller_addresses(network, is_accepted):
    with run_server(caller_addresses={"PACS": [network]}) as recorder:
        assert send_echo(recorder.port) is is_accepted


def test_server_refuses_store_from_commitment_only_peer():
    with run_server() as recorder:
        assert send_image(recorder.port, build_study(1)[0], "ARCHIVE") == 0x0124
    assert recorder.files == []


@pytest.mark.parametrize(
    "class_uid",
    [
        uid.VLEndoscopicImageStorage,
        uid.VLPhotographicImageStorage,
        uid.SecondaryCaptureImageStorage,
    ],
)
def test_server_stores_uncompressed_and_jpeg_images_from_dcmtk_unchanged(tmp_path, class_uid):
    (jpeg,) = build_study(1, SOPClassUID=class_uid)
    with run_server() as recorder:
        for image, options in (
            (jpeg, ["--propose-jpeg8"]),
            (jpeg, ["--propose-jpeg8", "--combine"]),
            (dicom.build_uncompressed(jpeg), ["--propose-implicit"]),
        ):
            path = dicom.save_dataset(image, tmp_path / "image.dcm")
            run_process(
                requirements.require_tool("storescu"),
                "-aet",
                "PACS",
                "-aec",
                "ANTRUM",
                "--required",
                *options,
                "127.0.0.1",
                recorder.port,
                path,
                check=True,
            )
            assert image.PixelData in recorder.files[-1]


def test_server_selects_first_supported_syntax_of_each_context():
    still, video = uid.VLEndoscopicImageStorage, uid.VideoEndoscopicImageStorage
    jpeg_xl = "1.2.840.10008.1.2.4.110"
    proposals = [
        (still, [uid.JPEGBaseline8Bit, uid.JPEGLSLossless], uid.JPEGBaseline8Bit),
        (still, [uid.JPEGLSLossless, uid.JPEGBaseline8Bit], uid.JPEGLSLossless),
        (still, [uid.JPEG2000MC, jpeg_xl, uid.ExplicitVRLittleEndian], jpeg_xl),
        (video, [uid.MPEG4HP41F, uid.MPEG2MPML], uid.MPEG4HP41F),
        (video, [uid.HEVCM10P51], uid.HEVCM10P51),
    ]
    contexts = [build_context(class_uid, syntaxes) for class_uid, syntaxes, _ in proposals]
    with (
        run_server() as recorder,
        connect_to_server(recorder.port, "PACS", contexts) as association,
    ):
        accepted_contexts = association.accepted_contexts[-len(proposals) :]
    assert [context.transfer_syntax[0] for context in accepted_contexts] == [
        expected for *_, expected in proposals
    ]
    assert recorder.refused_contexts == []


def test_server_stores_deflated_image_from_dcmtk(tmp_path):
    image = dicom.build_uncompressed(build_study(1)[0])
    path = dicom.save_dataset(image, tmp_path / "image.dcm")
    command = requirements.require_tool("storescu"), "-aet", "PACS", "-aec", "ANTRUM", "-xd"
    with run_server() as recorder:
        run_process(*command, "127.0.0.1", recorder.port, path, check=True)
    path.write_bytes(recorder.files[0])
    assert uid.DeflatedExplicitVRLittleEndian.encode() in recorder.files[0]
    assert read_header(path).instance_uid == image.SOPInstanceUID


def test_tls_server_accepts_only_trusted_certificate_despite_idle_client(tmp_path):
    server_tls, untrusted = (
        certificates.issue_certificates(tmp_path),
        certificates.issue_certificates(tmp_path, "untrusted"),
    )
    with (
        run_server(tls=server_tls) as recorder,
        socket.create_connection(("127.0.0.1", recorder.port)),
    ):
        assert send_echo(
            recorder.port,
            "+tls",
            server_tls["key"],
            server_tls["certificate"],
            "+cf",
            server_tls["trusted"],
            "-ta",
            "5",
        )
        assert not send_echo(
            recorder.port,
            "+tls",
            untrusted["key"],
            untrusted["certificate"],
            "+cf",
            server_tls["trusted"],
        )
        assert not send_echo(recorder.port, "+tla", "+cf", server_tls["trusted"])
        assert not send_echo(recorder.port)


def test_server_limits_size_of_each_object_separately():
    (small_image,) = build_study(1)
    with run_server(max_object_megabytes=1) as recorder:
        assert (
            send_image(
                recorder.port,
                dicom.build_uncompressed(small_image, np.zeros((1000, 1000, 3), np.uint8)),
            )
            is None
        )
        assert recorder.files == []
        with connect_to_server(
            recorder.port,
            contexts=[build_context(small_image.SOPClassUID, uid.ExplicitVRLittleEndian)],
        ) as association:
            assert [
                association.send_c_store(dicom.build_uncompressed(small_image)).Status
                for _ in range(3)
            ] == [0] * 3


def test_server_aborts_oversized_pdu_before_reading_it():
    with (
        run_server() as recorder,
        socket.create_connection(("127.0.0.1", recorder.port), 10) as connection,
    ):
        connection.sendall(struct.pack(">BBL", 1, 0, 2**31))
        assert connection.recv(1) == b"\x07"


def test_server_frees_association_of_sender_stalled_inside_pdu():
    with (
        run_server(timeout_seconds=0.5, max_associations=1) as recorder,
        socket.create_connection(("127.0.0.1", recorder.port), 20) as connection,
    ):
        connection.sendall(struct.pack(">BBL", 1, 0, 1000) + b"partial PDU")
        assert connection.recv(1) == b""

        def is_store_accepted():
            try:
                return send_image(recorder.port, build_study(1)[0]) == 0
            except PeerError:
                return False

        wait_until(is_store_accepted, 10)


def test_server_does_not_count_idle_connection_as_association():
    with (
        run_server(max_associations=1) as recorder,
        socket.create_connection(("127.0.0.1", recorder.port)),
    ):
        assert send_echo(recorder.port)


def test_stop_server_closes_open_associations():
    with ExitStack() as stack:
        with run_server() as recorder:
            association = stack.enter_context(connect_to_server(recorder.port))
        wait_until(lambda: not association.is_established, 10)
