"""The training-set archive of reviewed captions and their original images."""

import io
import json
import zipfile

from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until


def test_training_set_has_unchanged_originals_and_lists_the_others_as_missing(
    create_service, create_backends, origin, tmp_path
):
    directory = tmp_path / "photos"
    directory.mkdir()
    names = ("upload", "url", "file", "changed", "deleted", "unreviewed")
    images = {name: make_noise_image(name) for name in names}
    (directory / "file.png").write_bytes(images["file"])
    service = create_service(faults="stub_inference", folder_roots=directory, **create_backends())
    client = service.start().client
    urls = [
        origin.add_route(images["url"]),
        origin.add_route(images["changed"], make_noise_image("other")),
        origin.add_route(images["deleted"], 404),
    ]
    job, items = service.run_job([images["upload"], *urls, images["unreviewed"]])
    bulk_job = client.wait(client.submit_source(directory).id)
    reviewed_items = [*items[:4], *client.contents(bulk_job.id)]
    captions = ("upload", "url", "changed", "deleted", "file")
    for item, caption in zip(reviewed_items, captions, strict=True):
        client.correct(item.id, caption)
    wait_until(lambda: not service.execute_sql("SELECT 1 FROM originals WHERE due_at IS NOT NULL"))
    (directory / "file.png").unlink()

    with zipfile.ZipFile(io.BytesIO(b"".join(client.training_set()))) as archive:
        coco = json.loads(archive.read("captions.json"))
        contents_by_id = {
            image["id"]: archive.read(f"images/{image['file_name']}") for image in coco["images"]
        }
    contents_by_caption = {
        annotation["caption"]: contents_by_id[annotation["image_id"]]
        for annotation in coco["annotations"]
    }
    assert contents_by_caption == {name: images[name] for name in ("upload", "url", "file")}
    reasons = {record["caption"]: record["reason"] for record in coco["missing"]}
    assert reasons.keys() == {"changed", "deleted"}
    assert "has changed" in reasons["changed"]
    assert "404" in reasons["deleted"]
    assert {record["source"] for record in coco["missing"]} == set(urls[1:])

    client.delete(job.id, delete_corrections=True)
    client.forget_source(bulk_job.bulk.source_id, delete_corrections=True)
    wait_until(lambda: service.list_objects() == [], description="the deletion of the originals")
