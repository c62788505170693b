import faiss
import numpy


def distances(index):
    points = numpy.random.RandomState(0).rand(64, 8).astype("float32")
    index.add(points[4:])
    return index.search(points[:4], 3)[0].ravel().tolist()


def cpu():
    return distances(faiss.IndexFlatL2(8))


def gpu():
    if not hasattr(faiss, "StandardGpuResources"):
        raise RuntimeError("this faiss is built without GPU support")
    resources = faiss.StandardGpuResources()
    return distances(faiss.index_cpu_to_gpu(resources, 0, faiss.IndexFlatL2(8)))
