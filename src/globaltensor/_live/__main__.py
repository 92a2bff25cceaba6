"""What a pool starts for each rank."""

from globaltensor._live.worker import serve

if __name__ == "__main__":
    serve()
